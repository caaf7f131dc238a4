"""Generates ops.md and passes.md in docs/reference from the TableGen files. With --check, fails if they are stale."""

import argparse
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
GENERATED_NOTICE = "<!-- `make docs` writes this page from the TableGen files. -->"
DIALECTS = ["nn", "dist", "comm", "exec"]

Record = dict[str, Any]


class TableGenRecords:
    """The records of the TableGen file `source`, from `llvm-tblgen --dump-json`."""

    def __init__(self, source: str, llvm_directory: Path) -> None:
        command = [
            str(llvm_directory / "bin/llvm-tblgen"),
            "--dump-json",
            source,
            "-I",
            ".",
            "-I",
            str(llvm_directory / "include"),
        ]
        self._records = json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)

    def list_instances(self, name: str) -> list[Record]:
        """Returns the records that derive from the class `name`, in source order."""

        def get_location(record: Record) -> tuple[str, int]:
            file, line = record["!locs"][0].split(":")
            return file, int(line)

        return sorted((self._records[key] for key in self._records["!instanceof"].get(name, [])), key=get_location)

    def resolve_reference(self, reference: Record) -> Record:
        record = self._records[reference["def"]]
        return self.resolve_reference(record["constraint"]) if "OpVariable" in record["!superclasses"] else record


def format_description(record: Record) -> list[str]:
    summary = record["summary"].replace("|", "\\|")
    paragraphs = [summary and f"{summary}.", textwrap.dedent(record.get("description") or "").strip()]
    return [paragraph for paragraph in paragraphs if paragraph]


def format_table(header: list[str], rows: list[list[str]]) -> list[str]:
    lines = [header, ["---"] * len(header), *rows]
    return ["\n".join("| " + " | ".join(line) + " |" for line in lines)] if rows else []


def create_argument_row(kind: str, name: str, constraint: Record) -> list[str]:
    classes = constraint["!superclasses"]
    text = constraint["summary"]
    if "Attr" in classes:
        kind = "attribute"
    if constraint.get("defaultValue"):
        text += f"; by default `{constraint['defaultValue']}`"
    elif "Optional" in classes or constraint.get("isOptional"):
        text += "; optional"
    return [f"`{name}`", kind, re.sub(r"^variadic of", "any number of:", text)]


def format_op_section(op: Record, dialect: str, records: TableGenRecords) -> list[str]:
    name = f"{dialect}.{op['opName']}"
    rows = [
        create_argument_row(kind, label or kind, records.resolve_reference(constraint))
        for kind, values in [("operand", op["arguments"]), ("result", op["results"])]
        for constraint, label in values["args"]
    ]
    syntax = [f"```\n{name} {' '.join(op['assemblyFormat'].split())}\n```"] if op["assemblyFormat"] else []
    return [f"### {name}", *format_description(op), *syntax, *format_table(["Name", "Kind", "Constraint"], rows)]


def format_dialect_section(name: str, llvm_directory: Path) -> list[str]:
    records = TableGenRecords(f"dialects/{name}/{name.title()}.td", llvm_directory)
    (dialect,) = (record for record in records.list_instances("Dialect") if record["name"] == name)
    ops = [op for op in records.list_instances("Op") if op["opDialect"]["def"] == dialect["!name"]]
    ops.sort(key=lambda op: op["opName"])
    index = ", ".join(f"[{op['opName']}](#{name}{op['opName']})" for op in ops)
    blocks = [f"## {name}", *format_description(dialect), textwrap.fill(index, 120, break_long_words=False)]
    for op in ops:
        blocks += format_op_section(op, name, records)
    for attribute in records.list_instances("AttrDef"):
        if attribute["dialect"]["def"] == dialect["!name"] and attribute["summary"]:
            blocks += [f"### #{name}.{attribute['mnemonic']}", *format_description(attribute)]
    return blocks


def format_ops_page(llvm_directory: Path) -> list[str]:
    introduction = (
        "[Models](models.md) use [nn](#nn) and [dist](#dist). The compiler adds [comm](#comm) and [exec](#exec)."
    )
    return [
        "# Ops",
        GENERATED_NOTICE,
        introduction,
        *(block for name in DIALECTS for block in format_dialect_section(name, llvm_directory)),
    ]


def format_passes_page(llvm_directory: Path) -> list[str]:
    records = TableGenRecords("passes/Passes.td", llvm_directory)
    introduction = (
        "Each is a flag of `meshwright-opt`. [Architecture](../design/architecture.md) shows how they fit together."
    )
    blocks = ["# Passes", GENERATED_NOTICE, introduction]
    for pass_record in records.list_instances("Pass"):
        options = [records.resolve_reference(option) for option in pass_record["options"]]
        rows = [[f"`{option['argument']}`", option["description"]] for option in options]
        blocks += [
            f"## --{pass_record['argument']}",
            *format_description(pass_record),
            *format_table(["Option", "Meaning"], rows),
        ]
    return blocks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare the pages instead of writing them")
    parser.add_argument("--llvm", type=Path, default=Path("/usr/lib/llvm-22"), help="the LLVM installation prefix")
    arguments = parser.parse_args()
    for name, format_page in [
        ("docs/reference/ops.md", format_ops_page),
        ("docs/reference/passes.md", format_passes_page),
    ]:
        text = "\n\n".join(format_page(arguments.llvm)) + "\n"
        if not arguments.check:
            (ROOT / name).write_text(text)
        elif (ROOT / name).read_text() != text:
            sys.exit(f"{name}: error: the page is stale; run `make docs`")
    return 0


if __name__ == "__main__":
    sys.exit(main())
