/* An example program: predicts PPM, PGM and CSV files, and prints one JSON line per case. */
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "csv.h"
#include "example_model.h"
#include "netpbm.h"

#define USAGE                                                                                  \
  "Usage: predict [OPTION]... FILE...\n"                                                       \
  "FILE is a binary PPM or PGM image, or a CSV file whose header names the model's columns.\n" \
  "A CSV file may also have the columns id, and image or path with x, y, width and height.\n"  \
  "  --weights FILE          default: example_model.weights beside this program\n"             \
  "  --threads N             for each network; default: 1\n"                                   \
  "  --roi X,Y,WIDTH,HEIGHT  the box of each image that has none of its own\n"                 \
  "  --self-test             check the weights and the self-test cases first\n"                \
  "  --repeat N              predict each case N more times, and add their median `seconds`\n"

enum { kExitCaseError = 1, kExitFatalError = 2, kMaxFileBytes = 512 << 20 };
enum { kId, kImage, kPath, kX, kY, kWidth, kHeight, kRoleCount };
static const char* const kRoleNames[] = {"id", "image", "path", "x", "y", "width", "height"};

static bcsdk_context* context;
static int exit_status, repeat_count;

_Noreturn static void exit_with_error(const char* format, ...) {
  va_list values;
  va_start(values, format);
  fputs("predict: ", stderr);
  vfprintf(stderr, format, values);
  fputc('\n', stderr);
  va_end(values);
  exit(kExitFatalError);
}

static void* allocate_array(size_t count, size_t element_size) {
  void* array = calloc(count + 1, element_size);
  if (!array) exit_with_error("out of memory");
  return array;
}

static void print_string(const char* text) {
  putchar('"');
  for (const unsigned char* next = (const unsigned char*)text; *next; ++next) {
    if (*next < ' ' || *next == '"' || *next == '\\') {
      printf("\\u%04x", *next);
    } else {
      putchar(*next);
    }
  }
  putchar('"');
}

static void print_strings(const char* key, const char* const* texts, size_t count) {
  printf(",\"%s\":[", key);
  for (size_t i = 0; i < count; ++i) {
    if (i) putchar(',');
    print_string(texts[i]);
  }
  putchar(']');
}

static void print_probabilities(const char* key, const char* const* names, const double* values,
                                size_t count) {
  printf(",\"%s\":{", key);
  for (size_t i = 0; i < count; ++i) {
    if (i) putchar(',');
    print_string(names[i]);
    printf(isfinite(values[i]) ? ":%.17g" : ":null", values[i]);
  }
  putchar('}');
}

static void print_error(const char* id, const char* code, const char* message) {
  fputs("{\"id\":", stdout);
  print_string(id);
  fputs(",\"status\":\"error\",\"label\":null,\"probability\":null,\"review\":false,\"error\":",
        stdout);
  print_string(message);
  printf(",\"error_code\":\"%s\"}\n", code);
  exit_status = kExitCaseError;
}

static int compare_doubles(const void* first, const void* second) {
  return (*(const double*)first > *(const double*)second) -
         (*(const double*)first < *(const double*)second);
}

static double measure_median_seconds(const bcsdk_image* image, const bcsdk_box* box,
                                     const double* row) {
  const size_t column_count = example_model_get_info()->column_count;
  double* durations = allocate_array(repeat_count, sizeof(double));
  for (int i = 0; i < repeat_count; ++i) {
    struct timespec start, end;
    bcsdk_result result;
    clock_gettime(CLOCK_MONOTONIC, &start);
    example_model_predict_case(context, image, box, row, column_count, &result);
    clock_gettime(CLOCK_MONOTONIC, &end);
    durations[i] = (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec) / 1e9;
  }
  qsort(durations, repeat_count, sizeof(double), compare_doubles);
  const double median = durations[repeat_count / 2];
  free(durations);
  return median;
}

static void predict_case(const char* id, const bcsdk_image* image, const bcsdk_box* box,
                         const double* row) {
  const bcsdk_model_info* info = example_model_get_info();
  bcsdk_result result;
  const bcsdk_error error =
      example_model_predict_case(context, image, box, row, info->column_count, &result);
  if (error) {
    print_error(id, bcsdk_get_error_name(error), example_model_get_error_message());
    return;
  }
  fputs("{\"id\":", stdout);
  print_string(id);
  fputs(",\"status\":\"ok\",\"label\":", stdout);
  print_string(result.label);
  printf(",\"probability\":%.17g", result.probability);
  print_probabilities("probabilities", info->classes, result.probabilities, info->class_count);
  printf(",\"review\":%s", result.review ? "true" : "false");
  print_strings("reasons", result.reasons, result.reason_count);
  print_strings("reason_codes", result.reason_codes, result.reason_count);
  print_strings("warning_codes", info->warning_codes, info->warning_count);
  print_probabilities("members", info->members, result.member_probabilities, info->member_count);
  printf(",\"profile\":\"%s\"", result.profile);
  if (repeat_count) printf(",\"seconds\":%g", measure_median_seconds(image, box, row));
  puts("}");
}

/* Returns the contents and a null byte, or prints an error for `id` and returns NULL. */
static char* read_file(const char* id, const char* path, size_t* size) {
  struct stat status;
  FILE* file = NULL;
  if (stat(path, &status) == 0 && (!S_ISREG(status.st_mode) || status.st_size > kMaxFileBytes)) {
    print_error(id, "file_unreadable", "the path must be a regular file of at most 512 MiB");
    return NULL;
  }
  if (!(file = fopen(path, "rb"))) {
    print_error(id, "file_unreadable", strerror(errno));
    return NULL;
  }
  char* data = allocate_array(status.st_size, 1);
  *size = fread(data, 1, status.st_size, file);
  fclose(file);
  return data;
}

static int is_netpbm(const char* data) {
  return data[0] == 'P' && (data[1] == '5' || data[1] == '6') && data[2] &&
         strchr(" \t\r\n#", data[2]);
}

static void predict_image(const char* id, char* data, size_t size, const bcsdk_box* box,
                          const double* row) {
  bcsdk_image image;
  const char* failure;
  if (!is_netpbm(data)) {
    print_error(id, "unsupported_format", "the file is not a binary PGM or PPM image");
  } else if ((failure = decode_netpbm(data, size, &image))) {
    print_error(id, "corrupt_file", failure);
  } else {
    predict_case(id, &image, box, row);
  }
}

static int parse_box(const char* text, bcsdk_box* box) {
  int length = 0;
  sscanf(text, "%9" SCNd64 ",%9" SCNd64 ",%9" SCNd64 ",%9" SCNd64 "%n", &box->x, &box->y,
         &box->width, &box->height, &length);
  return length > 0 && !text[length];
}

/* A CSV file's header. `indices` has the cell of each role and then of each column, or `width`. */
typedef struct {
  const char* path;
  size_t width, *indices;
  char** cells; /* of the current record, and then an empty one */
  double* row;  /* NULL if the file has none of the model's columns */
} csv_table;

static const char* get_cell(const csv_table* table, size_t index) {
  return table->cells[table->indices[index]];
}

/* Ignoring a column that `bcsdk infer` converts would give another result. */
static void reject_source_column(const char* path, const char* header) {
  const bcsdk_model_info* info = example_model_get_info();
  for (size_t i = 0; i < info->column_count; ++i) {
    const bcsdk_column_info* column = &info->columns[i];
    for (size_t k = 0; k < column->source_name_count; ++k) {
      if (is_same_name(header, column->source_names[k]))
        exit_with_error("%s: replace the column %s with %s, which is %s", path, header,
                        column->name, column->allowed_values);
    }
  }
}

/* Ignoring a box that `bcsdk infer` reads would predict the whole image. */
static void reject_box_column(const char* path, const char* header) {
  static const char* const names[] = {"roi", "xmin", "ymin", "xmax", "ymax"};
  for (size_t i = 0; i < sizeof names / sizeof *names; ++i) {
    if (is_same_name(header, names[i]))
      exit_with_error("%s: replace the column %s with x, y, width and height", path, header);
  }
}

/* Finds each role and column among the cells. Returns 0 if the header names no input. */
static int bind_header(csv_table* table) {
  const bcsdk_model_info* info = example_model_get_info();
  size_t column_count = 0;
  for (size_t i = 0; i < kRoleCount + info->column_count; ++i) table->indices[i] = table->width;
  for (size_t cell = 0; cell < table->width; ++cell) {
    const char* header = table->cells[cell];
    size_t index = SIZE_MAX;
    for (size_t i = 0; i < (info->image_channel_count ? kRoleCount : kId + 1); ++i)
      if (is_same_name(header, kRoleNames[i])) index = i;
    for (size_t i = 0; i < info->column_count; ++i) {
      if (is_column_header(header, &info->columns[i])) index = kRoleCount + i;
      if (strcmp(header, info->columns[i].name) == 0) break;
    }
    if (index == SIZE_MAX) {
      reject_source_column(table->path, header);
      if (info->image_channel_count) reject_box_column(table->path, header);
      if (*header && info->allows_missing_values)
        fprintf(stderr, "predict: %s: ignoring the column %s\n", table->path, header);
      continue;
    }
    if (table->indices[index] < table->width)
      exit_with_error("%s: the column %s appears twice", table->path, header);
    table->indices[index] = cell;
    if (index >= kRoleCount) ++column_count;
  }
  if (column_count) table->row = allocate_array(info->column_count, sizeof(double));
  return column_count || *get_cell(table, kImage) || *get_cell(table, kPath);
}

static void predict_record(const csv_table* table, const char* id, const bcsdk_box* box) {
  const bcsdk_model_info* info = example_model_get_info();
  char text[PATH_MAX];
  for (size_t i = 0; table->row && i < info->column_count; ++i) {
    const bcsdk_column_info* column = &info->columns[i];
    const char* cell = get_cell(table, kRoleCount + i);
    if (parse_cell(cell, column, &table->row[i])) continue;
    snprintf(text, sizeof text, "%s must be %s; got '%s'", column->name, column->allowed_values,
             cell);
    print_error(id, "invalid_value", text);
    return;
  }
  const char* name = get_cell(table, *get_cell(table, kImage) ? kImage : kPath);
  if (!*name) {
    predict_case(id, NULL, NULL, table->row);
    return;
  }
  bcsdk_box own_box;
  snprintf(text, sizeof text, "%s,%s,%s,%s", get_cell(table, kX), get_cell(table, kY),
           get_cell(table, kWidth), get_cell(table, kHeight));
  if (strcmp(text, ",,,") != 0) {
    box = &own_box;
    if (!parse_box(text, &own_box)) {
      print_error(id, "invalid_box", "x, y, width and height must be four integers");
      return;
    }
  }
  const char* slash = *name == '/' ? NULL : strrchr(table->path, '/');
  snprintf(text, sizeof text, "%.*s%s", slash ? (int)(slash + 1 - table->path) : 0, table->path,
           name);
  size_t size;
  char* data = read_file(id, text, &size);
  if (data) predict_image(id, data, size, box, table->row);
  free(data);
}

static void predict_table(const char* path, char* text, const bcsdk_box* box) {
  static char empty_cell[] = "";
  if (strncmp(text, "\xef\xbb\xbf", 3) == 0) text += 3; /* a byte order mark */
  size_t max_width = 1;
  for (const char* next = text; *next && *next != '\n'; ++next) max_width += *next == ',';
  csv_table table = {.path = path, .cells = allocate_array(max_width, sizeof(char*))};
  table.indices =
      allocate_array(kRoleCount + example_model_get_info()->column_count, sizeof(size_t));
  table.width = split_record(&text, table.cells, max_width);
  if (table.width > max_width) table.width = 0; /* the header has a line break */
  while (table.width && !*table.cells[table.width - 1]) --table.width;
  table.cells[table.width] = empty_cell;
  if (!bind_header(&table)) {
    print_error(path, "invalid_table", "the header names none of the model's inputs");
    *text = '\0';
  }
  for (size_t number = 1; *(text += strspn(text, "\r\n")); ++number) {
    char default_id[32];
    snprintf(default_id, sizeof default_id, "%zu", number);
    const size_t count = split_record(&text, table.cells, table.width + 1);
    const int has_width =
        count == table.width || (count == table.width + 1 && !*table.cells[table.width]);
    table.cells[table.width] = empty_cell;
    if (has_width) {
      predict_record(&table, *get_cell(&table, kId) ? get_cell(&table, kId) : default_id, box);
    } else {
      print_error(default_id, "invalid_value", "the row does not have one cell per column");
    }
  }
  free(table.row);
  free(table.indices);
  free(table.cells);
}

static void predict_file(const char* path, const bcsdk_box* box) {
  size_t size;
  char* data = read_file(path, path, &size);
  if (!data) return;
  if (is_netpbm(data) || strlen(data) < size) {
    predict_image(path, data, size, box, NULL);
  } else {
    predict_table(path, data, box);
  }
  free(data);
  fflush(stdout);
}

/* By default, the weights are in the directory of the program. */
static const char* get_default_weights_path(void) {
  static const char name[] = "example_model.weights";
  static char path[PATH_MAX + sizeof name];
  if (readlink("/proc/self/exe", path, PATH_MAX) <= 0) return name;
  strcpy(strrchr(path, '/') + 1, name);
  return path;
}

int main(int argument_count, char** arguments) {
  bcsdk_options options = {.weights_path = get_default_weights_path(), .detects_drift = 1};
  bcsdk_box roi, *box = NULL;
  int runs_self_test = 0, file_count = 0;
  for (int i = 1; i < argument_count; ++i) {
    const char *option = arguments[i], *value = arguments[i + 1];
    if (option[0] != '-') {
      arguments[file_count++] = arguments[i];
    } else if (strcmp(option, "--help") == 0 || strcmp(option, "-h") == 0) {
      fputs(USAGE, stdout);
      return 0;
    } else if (strcmp(option, "--self-test") == 0) {
      runs_self_test = 1;
    } else if (value && strcmp(option, "--weights") == 0) {
      options.weights_path = arguments[++i];
    } else if (value && strcmp(option, "--threads") == 0 && atoi(value) > 0) {
      options.thread_count = atoi(arguments[++i]);
    } else if (value && strcmp(option, "--repeat") == 0 && atoi(value) > 0) {
      repeat_count = atoi(arguments[++i]);
      options.detects_drift = 0;
    } else if (value && strcmp(option, "--roi") == 0 && !box && parse_box(arguments[++i], &roi)) {
      box = &roi;
    } else {
      exit_with_error("the option %s or its value is invalid\n" USAGE, option);
    }
  }
  if (!file_count && !runs_self_test) exit_with_error("no input file\n" USAGE);

  if (example_model_create(&options, &context) ||
      (runs_self_test && example_model_run_self_test(context)))
    exit_with_error("%s", example_model_get_error_message());
  if (runs_self_test) fputs("The self-test passed.\n", stderr);
  for (int i = 0; i < file_count; ++i) predict_file(arguments[i], box);
  example_model_destroy(context);
  if (fflush(stdout) || ferror(stdout)) exit_with_error("cannot write the results");
  return exit_status;
}
