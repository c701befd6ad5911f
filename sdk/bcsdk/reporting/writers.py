"""Result writers: an aligned table for terminals, and JSON lines or CSV for programs."""

import csv
import functools
import io
import re
from collections.abc import Iterator, Mapping, Sequence

import msgspec
import numpy as np

from bcsdk.errors import get_error_code
from bcsdk.reasons import WARNING_TEXTS, WarningCode, get_reason_code
from bcsdk.reporting.text import escape_control_characters
from bcsdk.runtime.results import ResultBatch, ResultMetadata, SlideSummary
from bcsdk.system.spreadsheets import escape_formula
from bcsdk.types import Array

MODEL_COLUMNS = ("model", "rule", "operating_point")
# The files of bcsdk 0.1.0 end before these columns.
TRAILING_COLUMNS = ("source", "error_code", "reason_codes", "warning_codes", "input_hash")
SLIDE_COLUMNS = tuple(SlideSummary.__annotations__)  # last, if the model takes slides

# Searched in a batch's ids, each preceded by NUL: matches if any id may need quoting or escaping.
_UNSAFE_ID = re.compile(r'[,"\r\n]|\0[=@\t+-]')


class StoredResult(msgspec.Struct):
    """A result read back from an output file. `probability` is None for an error result."""

    id: str | None
    label: str | None
    probability: float | None
    review: bool
    model: dict[str, str]
    profile: str
    error: str | None
    source: str | None = None
    input_hash: str | None = None


def get_model_cells(model: Mapping[str, str]) -> list[str]:
    """Return the values of MODEL_COLUMNS for a result's `model` mapping."""
    return [model["digest"][:12], model["rule"], model["operating_point"]]


class JsonLinesWriter:
    """Encodes one JSON object per result."""

    def __init__(self, metadata: ResultMetadata) -> None:
        self.header = ""
        self._encoder = msgspec.json.Encoder()

    def encode_results(self, results: ResultBatch) -> bytes:
        """Return one UTF-8 line per result."""
        return self._encoder.encode_lines(map(vars, results))

    def read_results(self, lines: Iterator[str]) -> Iterator[StoredResult]:
        """Parse earlier output."""
        return map(msgspec.json.Decoder(StoredResult).decode, lines)


class CsvWriter:
    """Encodes one CSV row per result, with a probability column for each class and member."""

    def __init__(self, metadata: ResultMetadata) -> None:
        score_columns = [f"probability_{name}" for name in metadata.classes]
        score_columns += [f"member_{name}" for name in metadata.members]
        self._score_count = len(score_columns)
        self._profile = metadata.profile
        self._model_cells = get_model_cells(metadata.model)
        self._label_cells = np.array(
            [f",ok,{_format_row([name])}," for name in metadata.classes], object
        )
        columns = ["id", "status", "label", "probability", *score_columns, "review", "reasons"]
        columns += [*MODEL_COLUMNS, "profile", *(["judged"] if metadata.has_locations else [])]
        self._slide_columns = SLIDE_COLUMNS if metadata.has_slides else ()
        self._trailing_columns = TRAILING_COLUMNS + self._slide_columns
        self.header = _format_row([*columns, "error", *self._trailing_columns]) + "\n"
        self._short_header = _format_row([*columns, "error"]) + "\n"
        self._warning_codes = "; ".join(metadata.warning_codes)

    def encode_results(self, results: ResultBatch) -> bytes:
        """Return one UTF-8 row per result."""
        numbers = (
            results.malignant_probabilities,
            results.probabilities,
            results.member_probabilities,
        )
        scores = format_probability_rows(np.column_stack(numbers))
        ids = [case_id or "" for case_id in results.ids]
        if _UNSAFE_ID.search("\0" + "\0".join(ids)):
            ids = [_format_row([case_id]) if case_id else "" for case_id in ids]
        if results.profiles and results.locations:
            origins = [
                _format_row([*self._model_cells, profile, location])
                for profile, location in zip(results.profiles, results.locations, strict=True)
            ]
            suffixes = [f"false,,{origin}," for origin in origins]
        else:
            origin = _format_row([*self._model_cells, self._profile])
            origins = [origin] * len(ids)
            suffixes = [f"false,,{origin},"] * len(ids)
        for index, reasons in results.reasons.items():
            suffixes[index] = f"true,{_format_reasons(*reasons)},{origins[index]},"
        labels = self._label_cells[results.labels].tolist()
        for index, message in results.errors.items():
            labels[index] = ",error,,,"
            scores[index] = "," * self._score_count
            suffixes[index] = f"false,,{origins[index]},{_format_row([message])}"
        columns = [ids, labels, scores, suffixes]
        if self.header != self._short_header:
            columns += self._format_trailing_cells(results)
            if self._slide_columns:
                columns.append(
                    [_format_slide_cells(results.slides.get(i)) for i in range(len(ids))]
                )
        # One join over the whole batch is several times faster than building each line.
        stride = len(columns) + 1
        parts = ["\n"] * (stride * len(ids))
        for offset, cells in enumerate(columns):
            parts[offset::stride] = cells
        return "".join(parts).encode()

    def read_results(self, lines: Iterator[str]) -> Iterator[StoredResult]:
        """Parse earlier output, and from then on write its columns.

        Raise ValueError if its header is neither `self.header` nor that of bcsdk 0.1.0.
        """
        header = next(lines, self.header)
        if header not in (self.header, self._short_header):
            raise ValueError("its header differs")
        self.header = header
        error_index = -1 if header == self._short_header else -1 - len(self._trailing_columns)
        for row in csv.reader(lines):
            review, _, digest, rule, operating_point, profile, *_ = row[4 + self._score_count :]
            error, *trailing = row[error_index:]
            yield StoredResult(
                id=row[0],
                label=row[2],
                probability=float(row[3]) if row[3] else None,
                review=review == "true",
                model={"digest": digest, "rule": rule, "operating_point": operating_point},
                profile=profile,
                error=error,
                source=trailing[0] if trailing else None,
                input_hash=trailing[len(TRAILING_COLUMNS) - 1] if trailing else None,
            )

    def _format_trailing_cells(self, results: ResultBatch) -> list[list[str]]:
        """Return TRAILING_COLUMNS as three lists: the sources, the codes and the input hashes."""
        sources = results.sources
        if sources and sources.count(sources[0]) == len(sources):
            source_cells = [_format_row(["", sources[0] or ""])] * len(sources)
        else:
            source_cells = [_format_row(["", source or ""]) for source in sources]
        code_cells = [f",,,{self._warning_codes},"] * len(sources)
        for index, reasons in results.reasons.items():
            code_cells[index] = f",,{_format_reason_codes(*reasons)},{self._warning_codes},"
        for index, message in results.errors.items():
            code_cells[index] = f",{get_error_code(message)},,,"
        return [source_cells, code_cells, [text or "" for text in results.input_hashes]]


def format_probability_rows(probabilities: Array) -> list[str]:
    """Format each row with six decimals and a comma after every value. NaN is an empty cell.

    Digits are looked up three at a time for the whole batch, which is several times faster than
    formatting each float.
    """
    missing = np.isnan(probabilities)
    millionths = np.rint(np.where(missing, 0, probabilities).clip(0, 1) * 1e6).astype(np.int32)
    thousandths = millionths // 1000
    leading, trailing = _get_digit_tables()
    cells = np.empty(probabilities.shape, [("leading", "S5"), ("trailing", "S4")])
    cells["leading"] = leading.take(thousandths)
    cells["trailing"] = trailing.take(millionths - 1000 * thousandths)
    cells[missing] = b"?????", b"???,"
    text = cells.tobytes().decode()
    row_length = cells.strides[0]
    rows = [text[start : start + row_length] for start in range(0, len(text), row_length)]
    return [row.replace("????????", "") for row in rows] if missing.any() else rows


@functools.cache
def _get_digit_tables() -> tuple[Array, Array]:
    leading = np.array([b"%d.%03d" % divmod(number, 1000) for number in range(1001)])
    return leading, np.array([b"%03d," % number for number in range(1000)])


@functools.lru_cache(maxsize=256)
def _format_reasons(*reasons: str) -> str:
    return _format_row(["; ".join(reasons)])


@functools.lru_cache(maxsize=256)
def _format_reason_codes(*reasons: str) -> str:
    return "; ".join(map(get_reason_code, reasons))


def _format_slide_cells(slide: Mapping[str, object] | None) -> str:
    return "".join(f",{slide[name]}" if slide else "," for name in SLIDE_COLUMNS)


def _format_slide_note(slide: SlideSummary) -> str:
    note = f"{slide['positive_tile_count']:,} of {slide['tile_count']:,} tiles positive"
    length_mm = slide["largest_region_mm"]
    return f"{note}, largest region {length_mm:.2f} mm" if length_mm else note


def _format_row(cells: list[str]) -> str:
    csv.writer(buffer := io.StringIO()).writerow(map(escape_formula, cells))
    return buffer.getvalue().removesuffix("\r\n")


class TableWriter:
    """Encodes aligned columns. The id is last, because its width is unknown while streaming."""

    def __init__(self, metadata: ResultMetadata) -> None:
        self._label_width = max(map(len, [*metadata.classes, "label"]))
        self._members = metadata.members if metadata.has_modalities else ()
        self._warnings = [WARNING_TEXTS[WarningCode(code)] for code in metadata.warning_codes]
        self.header = self._format_line(
            "label",
            [f"p({metadata.positive_class})", *self._members],
            "review",
            "judged    id" if metadata.has_locations else "id",
        )

    def encode_results(self, results: ResultBatch) -> bytes:
        """Return one UTF-8 line per result."""
        lines = []
        for index, result in enumerate(results):
            scores = [
                ("" if result.error else "missing") if score is None else f"{score:.4f}"
                for score in (result.probability, *map(result.members.get, self._members))
            ]
            review = "" if result.error else "yes" if result.review else "no"
            location = f"{results.locations[index]:<10}" if results.locations else ""
            slide_notes = [_format_slide_note(result.slide)] if result.slide else []
            note = result.error or "; ".join([*slide_notes, *result.reasons, *self._warnings])
            suffix = location + (result.id or "") + (f"  ({note})" if note else "")
            lines.append(self._format_line(result.label or "error", scores, review, suffix))
        return "".join(lines).encode()

    def _format_line(self, label: str, scores: Sequence[str], review: str, suffix: str) -> str:
        score_text = f"{scores[0]:>12}" + "".join(f"  {score:>7}" for score in scores[1:])
        line = f"{label:<{self._label_width}}  {score_text}  {review:<6}  {suffix}"
        return escape_control_characters(line) + "\n"


type ResultWriter = TableWriter | JsonLinesWriter | CsvWriter

RESULT_WRITERS: dict[str, type[ResultWriter]] = {
    "table": TableWriter,
    "jsonl": JsonLinesWriter,
    "csv": CsvWriter,
}
