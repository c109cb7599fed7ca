"""From text to the words that keyword recall matches.

Scripts that are written without spaces give each character and each pair of neighbours, which needs no
dictionary. Other words lose their case, their accents and their English endings.
"""

import re
import unicodedata
from functools import lru_cache
from importlib import import_module
from itertools import pairwise

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af"
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # their vowel signs are not letters to `\w`
_TOKEN = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[{_INDIC}])+)")
_ACCENT = re.compile("[\u0300-\u036f]")
_LONGEST_STEMMED = 40

_STOP_CHARACTERS = "的了是我你您他她它们在有和与或吗呢吧啊呀请给个一这那就都也很什么怎把被着过不要帮下のはをにがとです"
_STOP_WORDS = (
    "a about also am an and any are as at be been but by can could d did do does for from had has have he her him"
    " his how i if in into is it its just ll m me my no not of on or our please re s she should so some t than that"
    " the their them then there these they this those to up us ve was we were what when where which who why will"
    " with would you your"
)
_STOP = frozenset([*_STOP_WORDS.split(), *_STOP_CHARACTERS])


def words(text: str) -> tuple[str, ...]:
    """Each word once, in order, without those too common to mean anything, unless there are no others."""
    bare = _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold())
    found: list[str] = []
    for unspaced, word in _TOKEN.findall(unicodedata.normalize("NFC", bare)):
        pairs = (first + second for first, second in pairwise(unspaced) if not {first, second} <= _STOP)
        found += [word] if word else [*pairs, *unspaced]
    telling = dict.fromkeys([word for word in found if word not in _STOP] or found)
    return tuple({_stem(w) if w.isascii() and len(w) <= _LONGEST_STEMMED else w: None for w in telling})


@lru_cache(10_000)
def _stem(word: str) -> str:
    # A stemmer has state, so threads cannot share one.
    return str(import_module("snowballstemmer").stemmer("english").stemWord(word))
