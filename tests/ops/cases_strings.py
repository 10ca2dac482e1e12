import numpy as np

from repertory.graph.tensors import as_tensor
from tests.ops.case import REFUSED, Case
from tests.ops.samples import flags

WORDS = as_tensor(["Hello, World!", "", " a  b\tc ", "Ünï ß 語", "a,b,,c,", "x\1"])
BROKEN = as_tensor([b"a\xffb", b"\xe8\xaa", b"\xe8\xaa\x9e\x80\x01", b"\xf0\x9f\x98\x80", b""])


def maps(rng):
    for x in (WORDS.reshape(2, 3), as_tensor(" Ab "), WORDS[:0]):
        for encoding in ("", "utf-8"):
            yield Case("StringLower", [x], {"encoding": encoding})
            yield Case("StringUpper", [x], {"encoding": encoding})
        for unit in ("BYTE", "UTF8_CHAR"):
            yield Case("StringLength", [x], {"unit": unit})
        yield Case("StringStrip", [x])
        yield Case("StringJoin", [[x, as_tensor("-"), x]], {"separator": "+"})
        for mode in flags("pad"):
            yield Case("EncodeBase64", [x], mode)
    yield Case("StringJoin", [[WORDS, WORDS[:1]]])
    texts = as_tensor([rng.bytes(size) for size in (0, 1, 3, 4, 8, 16, 17, 33, 64, 65, 300)])
    for buckets in (1, 1000, 2**63 - 1):
        yield Case("StringToHashBucketFast", [texts], {"num_buckets": buckets})
    for text in ("", "YQ", "YQ==", "-_-_", "+/+/", "Y", "Y Q"):
        yield Case("DecodeBase64", [as_tensor(text)])
    long = WORDS[[0, 3]]
    for unit in ("BYTE", "UTF8_CHAR"):
        for start, length in ((1, 3), (-3, 2), (-2, 9), (7, 1), (2, -1), (14, 1), ([0, 4], [2, 3])):
            yield Case("Substr", [long, np.int32(start), np.int32(length)], {"unit": unit})
    for axes in (0, -1, [0, 1], [1, 0], [], 2, [0, 0]):
        for mode in flags("keep_dims"):
            yield Case(
                "ReduceJoin", [WORDS.reshape(2, 3), np.int32(axes)], mode | {"separator": "|"}
            )
    yield Case("ReduceJoin", [WORDS[:0].reshape(2, 0), np.int32(1)])


def numbers(rng):
    floats = np.float32([0, -1.5, 1e10, 1e-7, 3.14159274, np.inf, np.nan])
    for attrs in ({}, {"precision": 2}, {"scientific": True}, {"shortest": True}, {"width": 12}):
        for x in (floats, np.float64(0.1), np.int64([-7, 2**40]), np.complex64(1 - 2j)):
            yield Case("AsString", [x], attrs)
    for x in (np.array([True, False]), np.uint8([200]), np.float16([0.1]), WORDS[:3]):
        yield Case("AsString", [x])
    for fill in ("0", "-", "+", "x"):
        for x in (np.int32([-7, 12]), np.uint8([3]), np.float32([-np.inf, np.inf, np.nan, -1])):
            yield Case("AsString", [x], {"width": 11, "fill": fill})
    for dtype in (np.float32, np.float64, np.int32, np.int64):
        texts = [
            "12",
            " -7 ",
            "1.5e2",
            "3000000000",
            "",
            "1_0",
            "1x",
            "-inf",
            "nan",
            "0x1F",
            "1e50",
        ]
        for text in texts if dtype in (np.float32, np.int32) else texts[:4]:
            yield Case("StringToNumber", [as_tensor([text])], {"out_type": dtype})
    raw = as_tensor([b"\1\0\2\0\0\0\x80?", b"\0\0\0@\1\2\3\4"])
    for dtype in (np.uint8, np.int16, np.float32, np.complex64):
        for mode in flags("little_endian"):
            yield Case("DecodeRaw", [raw], mode | {"out_type": dtype})
    for odd in (WORDS, WORDS[:1], WORDS[1:2], WORDS[:0]):
        yield Case("DecodeRaw", [odd], {"out_type": np.int16})
    yield Case("DecodePaddedRaw", [WORDS, np.int32(4)], {"out_type": np.uint8})


def regexes():
    patterns = (r"[[:punct:]]", r"\s+", r"(\w)(,)?", "x*", "", r"\p{L}+", "^.", r"\b", "(", "(?=a)")
    for pattern in patterns:
        for mode in flags("replace_global"):
            yield Case(
                "StaticRegexReplace", [WORDS], mode | {"pattern": pattern, "rewrite": r"<\0>"}
            )
        yield Case("StaticRegexFullMatch", [WORDS], {"pattern": f"{pattern}.*"})
    yield Case("RegexReplace", [WORDS, as_tensor(r"(\w)(,)?"), as_tensor(r"\2\\\1")])
    yield Case("RegexReplace", [BROKEN, as_tensor("[a-z]"), as_tensor("")])
    yield Case("RegexReplace", [WORDS, as_tensor("a"), as_tensor(r"\1")], expected=REFUSED)
    yield Case("RegexFullMatch", [WORDS, as_tensor("[a-c,]*")])
    yield Case("RegexFullMatch", [WORDS, WORDS])


def tokens():
    for separator in map(as_tensor, ("", " ", ",", ", ", ",,")):
        for mode in flags("skip_empty"):
            yield Case("StringSplit", [WORDS, separator], mode)
        for limit in (-1, 0, 1, 3):
            yield Case("StringSplitV2", [WORDS, separator], {"maxsplit": limit})
    yield Case("StringSplitV2", [WORDS[:0], as_tensor(",")])
    yield Case("StringSplit", [as_tensor("a b"), as_tensor(" ")])
    letters, splits = as_tensor(list("abcdef")), np.int64([0, 4, 4, 5, 6])
    marks = {"separator": "|", "left_pad": "<", "right_pad": ">"}
    for widths in ([1], [2, 3], [5]):
        for pad, preserve in ((0, False), (0, True), (1, True), (-1, False), (9, False)):
            attrs = marks | {"ngram_widths": widths, "pad_width": pad}
            attrs["preserve_short_sequences"] = preserve
            yield Case("StringNGrams", [letters, splits], attrs)
    yield Case("StringNGrams", [letters[:0], np.int32([0, 0])], attrs)
    yield Case("StringNGrams", [letters, np.int64([0, 9])], attrs)


def unicode():
    utf8 = {"input_encoding": "UTF-8"}
    yield Case("UnicodeDecode", [WORDS], utf8 | {"Tsplits": np.int32})
    yield Case("UnicodeDecode", [BROKEN], {"input_encoding": "ISO-8859-1"})
    yield Case("UnicodeDecode", [WORDS], {"input_encoding": "nonesuch"})
    for name in ("UTF-16", "UTF-32"):
        for text, order in (("a語", "BE"), ("\ufeffa語", "BE"), ("\ufeffa語", "LE")):
            given = as_tensor(text.encode(f"{name}-{order}"))
            yield Case("UnicodeDecodeWithOffsets", [given], {"input_encoding": name})
    codes, splits = np.int32([72, 0x8A9E, 0x1F600, 0xD800, -1, 0x110000]), np.int64([0, 3, 3, 6])
    for errors in ("replace", "ignore", "strict"):
        for mode in flags("replace_control_characters"):
            attrs = utf8 | mode | {"errors": errors, "replacement_char": 63}
            yield Case("UnicodeDecodeWithOffsets", [BROKEN], attrs)
            yield Case("UnicodeTranscode", [BROKEN], attrs | {"output_encoding": "UTF-16-BE"})
        yield Case("UnicodeEncode", [codes, splits], {"errors": errors, "output_encoding": "UTF-8"})
    yield Case("UnicodeEncode", [codes[:3], splits[:2]], {"output_encoding": "UTF-32-BE"})


def cases(rng):
    for family in (maps(rng), numbers(rng), regexes(), tokens(), unicode()):
        yield from family
