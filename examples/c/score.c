/* Runs a bundle's forests on rows from stdin, and fuses their outputs with the product rule.
 *
 *   score members/a.forest members/b.forest < rows.csv
 *
 * Each row is comma-separated numbers in the forests' feature order. One line of class
 * probabilities is printed per row. */
#include <bcsdk_kernels.h>
#include <stdio.h>
#include <stdlib.h>

static void require(int condition, const char* context, const char* message) {
  if (condition) return;
  fprintf(stderr, "score: %s: %s\n", context, message);
  exit(2);
}

static void check_status(bcsdk_status status, const char* context) {
  require(status == BCSDK_OK, context, bcsdk_last_error());
}

static void* allocate_zeroed(size_t count, size_t size) {
  void* memory = calloc(count, size);
  require(memory != NULL, "calloc", "out of memory");
  return memory;
}

static bcsdk_forest* load_forest(const char* path) {
  FILE* file = fopen(path, "rb");
  require(file && fseek(file, 0, SEEK_END) == 0 && ftell(file) > 0, path, "cannot read file");
  const size_t size = (size_t)ftell(file);
  void* packed = allocate_zeroed(size, 1);
  rewind(file);
  require(fread(packed, 1, size, file) == size, path, "cannot read file");
  fclose(file);
  bcsdk_forest* forest;
  check_status(bcsdk_forest_load(packed, size, &forest), path);
  free(packed);
  return forest;
}

/* Returns 0 at the end of the input. */
static int read_row(double* row, size_t feature_count) {
  for (size_t i = 0; i < feature_count; ++i) {
    const int match_count = scanf(i ? ",%lf" : "%lf", &row[i]);
    if (match_count == EOF && i == 0) return 0;
    require(match_count == 1, "stdin", "each row must have one number per feature");
  }
  require(getchar() != ',', "stdin",
          "a row has more columns than the forests have features; remove the id column");
  return 1;
}

int main(int argc, char** argv) {
  require(argc > 1, "usage", "score FOREST... < rows.csv");
  const size_t member_count = (size_t)argc - 1;
  bcsdk_forest** forests = allocate_zeroed(member_count, sizeof *forests);
  for (size_t member = 0; member < member_count; ++member)
    forests[member] = load_forest(argv[member + 1]);
  const size_t feature_count = bcsdk_forest_features(forests[0]);
  const size_t class_count = bcsdk_forest_outputs(forests[0]);
  for (size_t member = 1; member < member_count; ++member) {
    require(bcsdk_forest_features(forests[member]) == feature_count &&
                bcsdk_forest_outputs(forests[member]) == class_count,
            argv[member + 1], "feature count or class count differs from the first forest");
  }

  const bcsdk_fusion fusion = {
      .rule = BCSDK_RULE_PRODUCT, .members = member_count, .classes = class_count};
  double* row = allocate_zeroed(feature_count, sizeof *row);
  double* member_probabilities =
      allocate_zeroed(member_count * class_count, sizeof *member_probabilities);
  double* fused = allocate_zeroed(class_count, sizeof *fused);
  fprintf(stderr, "score: running on %s\n", bcsdk_isa());
  while (read_row(row, feature_count)) {
    for (size_t member = 0; member < member_count; ++member) {
      check_status(bcsdk_forest_predict_f64(forests[member], row, 1, 1,
                                            member_probabilities + member * class_count),
                   argv[member + 1]);
    }
    check_status(bcsdk_fuse_f64(&fusion, member_probabilities, 1, fused, 1), "fusion");
    for (size_t class_index = 0; class_index < class_count; ++class_index)
      printf("%.9f%c", fused[class_index], class_index + 1 < class_count ? ',' : '\n');
  }

  for (size_t member = 0; member < member_count; ++member) bcsdk_forest_free(forests[member]);
  free(forests);
  free(row);
  free(member_probabilities);
  free(fused);
  return 0;
}
