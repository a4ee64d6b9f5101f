"""Decode lists and objects that were saved as text, as happens in a CSV cell or an OpenAI tool call.

The text is JSON, or else what pandas and `datasets` write, which is the `repr` of Python or NumPy:

    [{'role': 'user', 'content': 'Hi', 'tool_calls': None}
     {'role': 'assistant', 'content': '', 'tool_calls': array([{'id': '1'}], dtype=object)}]

A `repr` is rewritten as JSON one token at a time, so no expression in it is ever evaluated.
"""

import ast
import json
import re
from typing import Any

from lensport.errors import InvalidRequest, brief

_REPR_TOKEN = re.compile(
    r"""
    (?P<text>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")
    | (?P<numpy>array\(|,\s*+(?:dtype=(?:'[^']*+'|\w+)|shape=\([\d, ]*+\))|\))
    | (?P<word>None|True|False|nan)
    | (?P<whole>(?<=\d)\.(?!\d))
    """,
    re.VERBOSE,
)
_JSON_WORDS = {"None": "null", "nan": "null", "True": "true", "False": "false"}
# NumPy puts only white space between the items of its outermost array.
_JSON_ITEM_END = re.compile(r'("(?:[^"\\]++|\\.)*+"|\})(\s++(?=["{]))?')


def decoded(value: Any, field: str) -> Any:
    """Return the value that a text stands for. Anything other than a text is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return _parsed(value)
    except (ValueError, SyntaxError, RecursionError):
        raise InvalidRequest(f"{field} is neither whole JSON nor a Python list: {brief(value)}") from None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        as_json = _REPR_TOKEN.sub(_json_token, text)
        return json.loads(_JSON_ITEM_END.sub(lambda found: found[1] + ("," if found[2] else ""), as_json))


def _json_token(found: re.Match[str]) -> str:
    """Rewrite one token of a `repr` as JSON. NumPy's `array(` and `dtype=` are dropped, and its `1.` becomes `1.0`."""
    if found["text"]:
        return json.dumps(ast.literal_eval(found["text"]))
    if found["word"]:
        return _JSON_WORDS[found["word"]]
    return ".0" if found["whole"] else ""


def without_nulls(value: Any) -> Any:
    """Remove null keys at every depth. Arrow adds them, to give each object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
