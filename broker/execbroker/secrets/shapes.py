"""What a secret looks like when nothing names it."""

from __future__ import annotations

import re
from itertools import pairwise

# The vendors' prefixes, by the fewest characters that follow. Most are as in gitleaks' rules.
_BY_LENGTH = {
    10: "xoxa- xoxb- xoxe- xoxo- xoxp- xoxr- xoxs- xapp- FLWSECK_TEST- FLWSECK-",
    16: """sk_live_ sk_test_ sk_prod_ rk_live_ rk_test_ rk_prod_ sm_aat_ sm_pat_ sm_sat_ NRJS-
        glpat- glcbt- gldt- glffct- glft- glimt- glagent- gloas- glptt- glrt- glsoat- GR1348941
        github_pat_ sq0atp- sq0csp- NRAK- NRII- hvs. hvb. hvr. dckr_pat_ tskey- GOCSPX- whsec_""",
    30: """ghp_ gho_ ghu_ ghs_ ghr_ npm_ hf_ api_org_ sk- pypi- rubygems_ CLOJARS_ AGE-SECRET-KEY-
        ops_ p8e- dop_v1_ doo_v1_ dor_v1_ dp.pt. dp.st. duffel_live_ duffel_test_ dt0c01. fo1_ fm1a_
        fm1r_ fm2_ fio-u- glc_ glsa_ HRKU- ico- lin_api_ ntn_ sha256~ pplx- pscale_tkn_ pscale_pw_
        pscale_oauth_ PMAK- pnu_ pul- rdme_ tk-us- SG. xkeysib- sntrys_ sntryu_ shippo_live_
        shippo_test_ shpat_ shpca_ shppa_ shpss_ squ_ sqp_ sqa_ sgp_ tfp_ gsk_ xai- r8_ nvapi- sbp_
        sb_secret_ lsv2_ tvly- nfp_ figd_ ya29. bedrock-api-key- AIza ATATT3 AKCp cmVmd ABSK AQVN
        dapi""",
}
_SHORTEST = {prefix: size for size, names in _BY_LENGTH.items() for prefix in names.split()}
_PREFIXES = tuple(_SHORTEST)
# These need more than a prefix. The group that matches is the part that may be shown.
_OTHER_PREFIXES = ("AKIA", "ASIA", "ABIA", "ACCA", "LTAI", "eyJ", "SK", "EAA")
_OTHERS = (
    r"(AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b|(LTAI)[A-Za-z0-9]{20}\b|(SK)[0-9a-f]{32}\b"
    r"|(eyJ)[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{8,}|(EAA[ACM])[A-Za-z0-9]{60,}"
)
# These prefixes say more than the vendor's. The last is the form that most other vendors follow.
_KINDS = (
    r"sk-ant-(?:api|oat|ort|admin)\d\d-|sk-(?:proj|svcacct|admin|or-v\d)-"
    r"|[a-z]{2,8}_(?:live_|test_)?(?=[A-Za-z]*\d)(?=[A-Za-z0-9]{24,}\Z)"
)

LONG_WORD = r"(?a)(?<![\w-])[\w-][\w.~-]{14,}+"
"""Any token that has a prefix starts such a word."""


def token_in(word: str) -> tuple[int, int] | None:
    """The place of the secret part, if the word starts with a token of a well-known form."""
    if word.startswith(_PREFIXES):
        prefix = next(each for each in _PREFIXES if word.startswith(each))
        rest = word[len(prefix) :].rstrip(".")
        if prefix.endswith(("_", "-")):  # Then a dot starts a file's suffix, or a domain.
            rest = re.sub(r"\.[a-z]{1,8}(?![\w-]).*", "", rest)
        unbroken = re.search(r"[A-Za-z0-9]{20}|(?=[a-zA-Z]{0,9}\d)[A-Za-z0-9]{10}", rest)
        if len(rest) >= _SHORTEST[prefix] and (unbroken or is_random(rest)):
            return len(prefix), len(prefix) + len(rest)
    elif word.startswith(_OTHER_PREFIXES) and (found := re.match(_OTHERS, word)):
        return found.end(found.lastindex or 0), found.end()
    return None


def public_prefix(token: str) -> str:
    """The start of a token that only says what kind it is, such as `ghp_`. It may be empty."""
    found = re.match(_KINDS, token)
    vendors = (prefix for prefix in _PREFIXES if token.startswith(prefix))
    return max((found[0] if found else "", *vendors), key=len)


def is_random(word: str) -> bool:
    """Whether it looks like random bytes in base 62 or 64.

    Hexadecimal digits do not count, since commits, digests and ids are written in them.
    """
    if len(word) < 20 or not re.fullmatch(r"[A-Za-z0-9+/_.~-]+={0,2}", word):
        return False
    word = word[:256]
    kinds = ["A" if c.isupper() else "a" if c.islower() else "0" * c.isdigit() for c in word]
    # A capital before a small letter is how words start, so that is no change.
    changes = sum(a + b in ("aA", "a0", "A0", "0a", "0A") for a, b in pairwise(kinds))
    in_words = sum(map(len, re.findall(r"[A-Z]?[a-z]{3,}|[A-Z]{5,}|\d{4,}|[\W_]", word)))
    mixed = min(kinds.count("A"), kinds.count("a")) >= 0.12 * len(word)
    return mixed and changes >= 0.22 * len(word) and in_words < 0.7 * len(word)


def is_path(value: str) -> bool:
    path = r"(?:~|\.\.?|\$\{?\w+\}?|/[\w.@-]+)(?:/[\w.@ -]+)+/?"
    return re.fullmatch(path, value) is not None and not is_random(value)


def is_like_a_password(word: str) -> bool:
    """Whether it is one word that reads as no name, number, option, path, file or host."""
    if len(word) < 8 or re.search(r"\s|://|\*\*\*", word):
        return False
    if is_random(word):
        return True
    if re.search(r"^[-~$@.]|/|\.[a-z][a-z0-9]{0,7}(?::\d+)?$|^v?[\d.:-]+$", word):
        return False
    plain = r"(?:[A-Z]?[a-z]{2,}+)++\d?|[A-Z]+\d?|[a-z]?\d*"
    if not all(re.fullmatch(plain, part) for part in re.split(r"[-_.:=,@]", word)):
        return True
    return len(word) >= 24 or (len(word) >= 14 and bool(re.search("(?i)secret|passw", word)))
