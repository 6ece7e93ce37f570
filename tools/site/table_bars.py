"""A hook for MkDocs. In a table's code, GitHub needs a bar escaped, and MkDocs needs it plain."""

import re


def on_page_markdown(markdown: str, **_: object) -> str:
    def unescape_code(row: re.Match[str]) -> str:
        return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])

    return re.sub(r"^\|.*", unescape_code, markdown, flags=re.MULTILINE)
