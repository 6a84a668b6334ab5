"""The `prepare` command: from text files and tables to a Megatron dataset."""

import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from rich.progress import DownloadColumn, Progress

from yunmo_megatron.data.prepare import write_dataset
from yunmo_megatron.data.readers import Reader, find_files
from yunmo_megatron.data.tokenizers import load_tokenizer
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.training.display import make_console

_SKIPS_SHOWN = 10
_WARNINGS_SHOWN = 10


def prepare(args: Namespace) -> None:
    """Tokenize the documents of `args.inputs` into the dataset `args.output`."""
    if args.output.suffix in (".bin", ".idx") or args.output.name in ("", ".."):
        raise ConfigError(
            f"--output is the dataset's name without an extension, such as data/corpus; got {args.output}."
        )
    if not 1 <= args.max_record_mib <= 2000:
        raise ConfigError(f"--max-record-mib must be from 1 to 2000, got {args.max_record_mib}.")
    files, console, skipped = find_files(args.inputs, args.output), make_console(sys.stderr), 0
    tokenizer, warnings = load_tokenizer(args.tokenizer), 0
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # unwinding removes the partial output

    def reject(problem: str) -> None:
        nonlocal skipped
        if not args.skip_bad_records:
            raise ConfigError(
                f"{problem}\nNothing was written. To count such records and go on, add --skip-bad-records."
            )
        skipped += 1
        if skipped <= _SKIPS_SHOWN:
            console.print(f"skipped {problem}", soft_wrap=True)

    def warn(message: str) -> None:
        nonlocal warnings
        warnings += 1
        if warnings <= _WARNINGS_SHOWN:
            console.print(f"WARNING: {message}", style="yellow", soft_wrap=True)

    with Progress(
        *Progress.get_default_columns(), DownloadColumn(), console=console, disable=not console.is_terminal
    ) as bar:
        sizes = [path.stat().st_size if path.exists() else 0 for path in files]
        task = bar.add_task("Tokenizing", total=sum(sizes))
        reader = Reader(
            text_key=args.text_key,
            by_line=args.by_line,
            max_record_mib=args.max_record_mib,
            reject=reject,
            warn=warn,
            track=lambda file: bar.wrap_file(file, task_id=task),
        )

        def texts() -> Iterator[str]:
            for path in files:  # so that a missing column in the last file does not cost hours of tokenizing
                reader.check(path)
            if all_checked := all(path in reader.formats for path in files):
                _warn_of_unused_key(reader, files)
            for path, bytes_done in zip(files, accumulate(sizes), strict=True):
                yield from reader.documents(path)
                bar.update(task, completed=bytes_done)  # pyarrow opens a Parquet file itself, unseen by the bar
            if not all_checked:  # a pipe's format is known only once it has been read
                _warn_of_unused_key(reader, files)

        try:
            documents, tokens = write_dataset(texts(), args.output, tokenizer)
        except OSError as error:
            raise ConfigError(f"Cannot write {args.output}: {error.strerror}. Nothing was written.") from None
    if warnings > _WARNINGS_SHOWN:
        console.print(f"{warnings - _WARNINGS_SHOWN:,} more warnings are not shown.")
    plain = [path for path, kind in reader.formats.items() if kind == "text"]
    if args.text_key is not None and 0 < len(plain) < len(reader.formats):
        print(f"Read as plain text: {plain[0]}" + f" and {len(plain) - 1:,} more" * (len(plain) > 1) + ".")
    print(f"{documents:,} documents and {tokens:,} tokens written to {args.output}.bin and .idx; {skipped:,} skipped.")
    print(f"Train on them with --data-path {args.output}")


def _warn_of_unused_key(reader: Reader, files: Sequence[Path]) -> None:
    if reader.text_key is not None and files and all(reader.formats[path] == "text" for path in files):
        reader.warn(
            f"No input uses --text-key '{reader.text_key}': none is JSON Lines, Parquet or a table with that column. "
            f"Each {'line' if reader.by_line else 'file'} is one document of plain text."
        )
