"""Keeping a name as text in Markdown, LaTeX and CSV."""

import re
import unicodedata

GREEK = """
    alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau
    upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega
"""
# pdfLaTeX refuses most of these outside maths, such as the letter in "λ=0.3".
MATHS = {
    **dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", GREEK.split(), strict=True)),
    **{"±": "pm", "×": "times", "≤": "leq", "≥": "geq", "†": "dagger", "‡": "ddagger"},
}
LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # At the start of a row, these would be read as arguments of the line break before them.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",  # The default text font has no straight quotation mark.
    "–": "--",
    "−": "$-$",
    **{character: f"$\\{command}$" for character, command in MATHS.items()},
}
MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?)"
)
TRUTH_OR_DATE = re.compile(rf"(true|false|{MONTH}\W*\d[\d\W]*(am|pm)?)\s*", re.IGNORECASE)


def markdown_text(text: str) -> str:
    """``text`` for a cell of a Markdown table, or for the middle of a line."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _one_line(text))


def latex_text(text: str) -> str:
    """``text`` for a cell, a caption or a paragraph. It needs no package."""
    characters = _one_line(unicodedata.normalize("NFC", text))
    # TeX would join a doubled character into a dash or a quotation mark.
    pieces = re.split(r"(?<=-)(?=-)|(?<=')(?=')|(?<=,)(?=,)", characters)
    return "{}".join("".join(LATEX.get(one, one) for one in piece) for piece in pieces)


def csv_text(text: str) -> str:
    """``text``, after an apostrophe if a spreadsheet might read a formula, a number or a date.

    Quotation marks would not do, since spreadsheets convert quoted fields too.
    """
    is_safe = not text or (text[0].isalpha() and not TRUTH_OR_DATE.fullmatch(text))
    return text if is_safe else f"'{text}"


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)
