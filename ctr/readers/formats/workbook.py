"""Turns a workbook's first sheet into CSV, so that its titles, header and totals are read as in any file."""

import csv
import io
import logging

from ctr.errors import DataError

# The first bytes of the two containers: a zip archive for .xlsx, .xlsb and .ods, and that of the older .xls.
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def sheet_as_csv(workbook: bytes, name: str, decimal: str) -> bytes:
    """Return the first visible sheet as comma-separated UTF-8, whose lines are numbered as its rows are.

    Args:
        workbook: The whole file.
        name: What messages call the file.
        decimal: The decimal mark to write numbers with.

    Raises:
        DataError: If the file is not a workbook that can be opened.
    """
    from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(workbook))
        visible = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
        first, *others = visible or book.sheet_names
        sheet = book.get_sheet_by_name(first, load_merged_cells=False)
        rows = sheet.to_python(preserve_errors=True)
    except CalamineError as error:
        raise DataError(
            f"it cannot be read as a workbook ({error}): save the sheet as CSV, "
            "or if it is a zip archive, end its name with .zip"
        ) from error
    if others:
        logging.getLogger("ctr").warning(
            f"{name}: only the first sheet, {first!r}, is read. "
            f"To read {', '.join(map(repr, others))}, save each as a file of its own."
        )

    def text_of(cell: object) -> object:
        if isinstance(cell, float):  # A sheet stores every number as one, even an id or a count.
            return str(cell).removesuffix(".0").replace(".", decimal)
        return cell.value if isinstance(cell, CellError) else cell

    text = io.StringIO()
    text.write("\n" * (sheet.start[0] if sheet.start else 0))
    csv.writer(text).writerows(map(text_of, row) for row in rows)
    return text.getvalue().encode()
