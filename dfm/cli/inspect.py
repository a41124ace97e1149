import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dfm.errors import UserError


def command(
    path: Annotated[str, Argument(metavar="DATASET|RUN", help="A dataset's folder or URL, a metadataset, or a run.")],
    as_json: Annotated[bool, Option("--json", help="Print everything as JSON.")] = False,
    sheet: Annotated[
        Path | None,
        Option(metavar="FILE", help="Decode some samples into a contact sheet, .png or .html. Loads the VAE."),
    ] = None,
    pack_tokens: Annotated[
        int | None, Option(min=1, help="Try this pack size. By default, the longest sample's tokens.")
    ] = None,
) -> None:
    """Show what a dataset holds, or how far a run has come."""
    from dfm.reports.inspection import inspect
    from dfm.reports.inspection_text import as_text

    facts = inspect(path, pack_tokens)
    is_data = facts["kind"] in ("dataset", "blend")
    if sheet:
        if not is_data:
            raise UserError(f"{path} is a run, and --sheet is for datasets; leave it out")
        from dfm.reports.contact_sheet import write_contact_sheet

        write_contact_sheet(path, sheet)
    print(json.dumps(facts, indent=2) if as_json else as_text(facts))
    if is_data and not as_json:
        print(
            f"\nWrote {sheet}"
            if sheet
            else "\nTo see what the model will see, add --sheet FILE.png or --sheet FILE.html"
        )
