"""The JSON records that dfm stores. Each carries a format version, so that an older dfm never misreads a newer one."""

from pydantic import BaseModel, ValidationError

from dfm.errors import UserError


class _Version(BaseModel):
    format_version: int


def parse_record[T: BaseModel](kind: type[T], content: bytes, file: object, remedy: str) -> T:
    """The default of `kind.format_version` is the newest that we read. `file` and `remedy` are for messages."""
    try:
        if (version := _Version.model_validate_json(content).format_version) > kind.model_fields[
            "format_version"
        ].default:
            raise UserError(f"{file} has format {version}, which is newer than this dfm; upgrade dfm")
        return kind.model_validate_json(content)
    except ValidationError:
        raise UserError(f"{file} is damaged or not dfm's; {remedy}") from None
