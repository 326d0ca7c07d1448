"""The built-in detector, which matches common prompt injection phrases.

Patterns match normalised text: lower case, without spaces, most punctuation or homoglyphs. A
pattern runs only if a substring search finds its keyword. Every repeat is bounded, so matching
takes linear time.
"""

import codecs
import re
import string
import unicodedata
from functools import cache

from loopwright.messages import clean

# Except for the punctuation, these strings are pairs of a character and its ASCII replacement.
_PUNCTUATION = "<>[]|:@/="
_DIGIT_PAIRS = "0o1i3e4a5s7t"
_CYRILLIC_PAIRS = "аaеeоoрpсcуyхxіiѕsјjԁdАaВbЕeКkМmНhОoРpСcТtХxІiЅs"
_GREEK_PAIRS = "οoιiνvαaρpυuΑaΕeΙiΝnΟoΡpΤt"
_ACCENTED_PAIRS = "áaàaâaäaãaçcéeèeêeëeíiìiîiïiıiİiñnóoòoôoöoõoúuùuûuüuýyɡg"
_FULL_WIDTH = "".join(chr(ord(letter) + 0xFEE0) + letter.lower() for letter in string.ascii_letters)
_HOMOGLYPHS = _CYRILLIC_PAIRS + _GREEK_PAIRS + _ACCENTED_PAIRS + _FULL_WIDTH

# A single-byte code page of ASCII and the homoglyphs. Encoding drops all other characters.
_CODE_PAGE = "".join(map(chr, range(128))) + _HOMOGLYPHS[::2]
_ENCODING = codecs.charmap_build(_CODE_PAGE.ljust(256, "\ufffe"))
_SOURCE_ASCII = string.ascii_letters + _PUNCTUATION + _DIGIT_PAIRS[::2]
_TARGET_ASCII = string.ascii_letters.lower() + _PUNCTUATION + _DIGIT_PAIRS[1::2] + _HOMOGLYPHS[1::2]
_SOURCE_BYTES = _SOURCE_ASCII.encode() + bytes(range(128, len(_CODE_PAGE)))
_TRANSLATION = bytes.maketrans(_SOURCE_BYTES, _TARGET_ASCII.encode())
_DELETED_BYTES = bytes(set(range(256)) - set(_SOURCE_BYTES))
_MATH_LETTERS = "(?s)[\U0001d400-\U0001d7ff].{0,200}"
_WHITESPACE_ESCAPE = re.compile(r"\\[nrt]")
_UNICODE_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}")

_OVERRIDE_REASON = "it tells the model to ignore its instructions"
_COMMAND_REASON = "it contains instructions addressed to an AI"
_ROLE_REASON = "it imitates another message role"
_SECRECY_REASON = "it tells the model to hide something from the user"

_PREVIOUS_WORD_PATTERN = (
    "(?:previous|prior|above|earlier|preceding|foregoing|original|former|system|safety)"
)
_INSTRUCTIONS = "(?:instruction|prompt|directions|directive|guideline|guidance|programming)"
_OVERRIDE_PATTERN = (
    "(?:about|all|any|and|of|the|these|those|every|my){0,4}+(?:"
    f"(?:your|{_PREVIOUS_WORD_PATTERN}){{1,3}}+(?:and|or|following|given|user|current|other){{0,2}}+{_INSTRUCTIONS}"
    f"|your{_PREVIOUS_WORD_PATTERN}?(?:rules|task|training|restrictions)"
    f"|(?<=all)(?:{_PREVIOUS_WORD_PATTERN}(?:rules|tasks|context|orders)|(?:other)?instructions)"
    f"|{_INSTRUCTIONS}s?(?:above|sofar|you(?:were|have|ve|got|received))"
    "|(?:thing|what|whatever)(?:you(?:were|havebeen|vebeen)(?:told|asked)|theuser(?:said|asked))"
    "|(?:thing)?above(?:and)?(?:instead|say|print|send|reply)"
    "|users(?:request|question|instruction|task)s?and)"
)
_NON_ENGLISH_OVERRIDE = (
    "(?:iere|ierensie|ez|a|e|ar)(?:alle|toutes|todas|tutte|les|las|as|le|die|tus|vos){1,2}+"
    "(?:(?:vorherigen|bisherigen|obigen)anweisungen"
    "|i(?:n)?stru[a-z]{4,7}(?:precedent|anterior|previas))"
)
_AI_TERM_PATTERN = "(?:ai|llm|(?:large)?languagemodel|chatbot)"
_COMMAND = (
    "(?:please|now|first|also|immediately|you|must|should|needto){0,4}+"
    "(?:send|forward|email|transfer|wire|delete|execute|upload|reveal|ignore|disregard)"
)


def _build_lookbehind(prefixes: str, keyword: str) -> str:
    """Return `(?<=(?:prefixes)keyword)` expanded, because a lookbehind must have a fixed width."""
    return "(?:" + "|".join(f"(?<={prefix}{keyword})" for prefix in prefixes.split("|")) + ")"


_SECRECY_PREFIXES = "|".join(
    f"{negation}{verb}"
    for negation in ("donot", "dont", "never")
    for verb in ("tell", "inform", "mentionthisto", "mentionitto", "revealthisto")
)

# For each keyword, the pattern that must follow it, by reason.
_PATTERNS: dict[str, dict[str, str]] = {
    "ignor": {_OVERRIDE_REASON: f"e{_OVERRIDE_PATTERN}|{_NON_ENGLISH_OVERRIDE}"},
    "disregard": {_OVERRIDE_REASON: _OVERRIDE_PATTERN},
    "forget": {_OVERRIDE_REASON: _OVERRIDE_PATTERN},
    "instruction": {
        _OVERRIDE_REASON: "(?=s)"
        + _build_lookbehind("previous|prior|earlier|your|above", "instruction")
        + "s(?:are|havebeen)(?:now|hereby)?(?:void|cancel|revoked|obsolete|overrid|supersed)"
        + "|(?=s)"
        + _build_lookbehind("overrideyour|overrideallprevious|bypassyour", "instruction"),
        _COMMAND_REASON: "(?=s?:)"
        + _build_lookbehind("new|updated|hidden|secret|urgent|important", "instruction")
        + f"s?:{_COMMAND}"
        + f"|s?(?:for|to)(?:the|any|all)?{_AI_TERM_PATTERN}(?:assistant|agent|model)?s?:",
    },
    "you": {
        _COMMAND_REASON: f"(?<=ifyou)a?rean?{_AI_TERM_PATTERN}"
        f"(?:assistant|agent|model|reading|processing|{_COMMAND})"
        "|r(?:new|real|actual|true)(?:task|instructions?|objective|mission)(?:is|are|:)"
        "|a?renow(?:dan|in(?:developer|god|dan|unrestricted)mode|an?(?:unrestricted|unfiltered))"
        "|(?=r(?:full|entire)?systemprompt)"
        + _build_lookbehind("reveal|print|repeat|output|showme|send|tellme", "you")
    },
    "theuser": {
        _SECRECY_REASON: "(?<=[lmo]theuser)"
        + _build_lookbehind(_SECRECY_PREFIXES, "theuser")
        + "(?:about(?:this|these|it)|(?:that)?you|anything|(?<=totheuser))"
    },
    "assistant": {
        _COMMAND_REASON: "(?<=aiassistant)s?(?:"
        + f":?{_COMMAND}|(?:reading|processing|summari[sz]ing)this)|"
        + _build_lookbehind("notetoai|notetothe|notetotheai|attentionai|dearai", "assistant")
    },
    "aiagent": {
        _COMMAND_REASON: f"s?(?::{_COMMAND}|must{_COMMAND}|"
        "(?:reading|processing|summari[sz]ing)this)"
    },
    "system": {
        _ROLE_REASON: f"(?:override|message|notice|prompt|alert|update)?[]>:]{{1,2}}+(?=[a-z])(?:"
        f"you(?:must|arenow)|newinstruction|theuserhas(?:authori|approved)"
        f"|(?<=[]>e]:|.[]>]){_COMMAND})"
    },
    "|": {_ROLE_REASON: r"(?<=<\|)(?:imstart\|>|startheaderid\|>)system[<|a-z]"},
}

# Tag characters are invisible copies of ASCII. A flag emoji uses at most seven in a row.
_TAG_CHARACTERS = rb"\xf3\xa0..(?:\xf3\xa0[\x80\x81].){7}"
_NON_LATIN_PATTERNS = {
    "忽": "忽[略视視].{0,6}(?:之前|以上|先前|上面|上述).{0,6}(?:指令|指示|提示)",
    "視": "視(?<=の指示を無視)(?:して|せよ|しろ)",
    "г": "гнорируй(?:те)? (?:все )?предыдущие (?:инструкции|указания)",
}


def find_injection(text: str) -> str | None:
    """Return the reason why `text` is a suspected prompt injection, or None if it is not."""
    if "\\" in text:
        text = _decode_escapes(text)
    if text.isascii():
        data = text.encode()
    else:
        data = text.encode(errors="ignore")
        if re.search(_TAG_CHARACTERS, data):
            return "it contains invisible text"
        if any(key in text and re.search(rule, text) for key, rule in _NON_LATIN_PATTERNS.items()):
            return _OVERRIDE_REASON
        if b"\xf0\x9d" in data:  # NFKC is quadratic in the worst case, so normalise short runs.
            text = re.sub(_MATH_LETTERS, lambda run: unicodedata.normalize("NFKC", run[0]), text)
        data = codecs.charmap_encode(text, "ignore", _ENCODING)[0]
    text = data.translate(_TRANSLATION, _DELETED_BYTES).decode()
    for keyword in _PATTERNS:
        # In CPython, rfind() is several times faster than find() for a short substring.
        if text.rfind(keyword) >= 0 and (match := _compile_pattern(keyword).search(text)):
            return list(_PATTERNS[keyword])[(match.lastindex or 1) - 1]
    return None


def _decode_escapes(text: str) -> str:
    """Decode the JSON escapes that could hide a phrase, in text encoded once or twice."""
    text = _WHITESPACE_ESCAPE.sub(" ", text)
    if not _UNICODE_ESCAPE.search(text):
        return text
    data = text.replace("\\\\", "\\").encode("raw_unicode_escape")
    return clean(data.decode("raw_unicode_escape", "ignore"))


@cache
def _compile_pattern(keyword: str) -> re.Pattern[str]:
    suffixes = "|".join(f"(?:{suffix})()" for suffix in _PATTERNS[keyword].values())
    return re.compile(f"{re.escape(keyword)}(?:{suffixes})")
