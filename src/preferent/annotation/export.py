"""`labels export`: writes the canonical rows that `--data` would read from a label store."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from preferent.annotation.config import ExportConfig
from preferent.common.formatting import escape_control_characters, format_count
from preferent.common.paths import split_source_path
from preferent.data import media
from preferent.data.errors import quote_values
from preferent.data.label_store.database import LABEL_STORE_SUFFIX
from preferent.data.reader import read_dataset
from preferent.data.writer import serialize_example, validate_output_path, write_jsonl
from preferent.errors import DataError


@dataclass(frozen=True)
class ExportResult:
    out: Path
    row_count: int
    attributes: list[str]
    drop_counts: Counter[str]

    def __str__(self) -> str:
        lines = [f"Wrote {format_count(self.row_count, 'row')} to {self.out}."]
        lines += [f"Dropped {count:,}: {reason}." for reason, count in self.drop_counts.most_common()]
        if len(self.attributes) > 1:
            lines.append(f"To train, give --data {self.out}:ATTRIBUTE, from {quote_values(self.attributes)}.")
        return escape_control_characters("\n".join(lines))


def export_labels(config: ExportConfig) -> ExportResult:
    store_path, _ = split_source_path(config.store)
    if store_path is None or store_path.suffix != LABEL_STORE_SUFFIX:
        raise DataError(
            f"{config.store} is not a label store. Give the {LABEL_STORE_SUFFIX} file of `annotate`."
        )
    output_path = Path(config.out)
    validate_output_path(output_path)
    dataset = read_dataset(config.store, images="none")
    rows = (
        media.rebase_paths(row, dataset.media_directory, output_path.parent)
        for example in dataset
        for row in serialize_example(example)
    )
    row_count = write_jsonl(output_path, rows)
    return ExportResult(output_path, row_count, list(dataset.attribute_counts), dataset.drop_counts)
