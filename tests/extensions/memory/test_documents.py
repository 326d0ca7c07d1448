import asyncio
import re
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopwright as lw
from tests.support.stores import store  # noqa: F401

# ruff: noqa: F811

HANDBOOK = "# Handbook\n\n## Refunds\n\nWithin 30 days.\n\n## Café\n\nOpens at nine.\n"

PDF = b"""%PDF-1.4
1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj
2 0 obj <</Type/Pages/Kids[3 0 R]/Count 1>> endobj
3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 200 200]/Contents 4 0 R
/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>> endobj
4 0 obj <</Length 39>> stream
BT /F 12 Tf 9 9 Td (Parking free) Tj ET
endstream endobj
trailer <</Root 1 0 R>>
startxref
0
%%EOF"""


def open_shared_memories(store=None):
    return lw.Memories(store or lw.open_store(), shared=True, embeddings=None)


async def list_passages(memories):
    return [record.text for record in reversed(await memories.list(documents=True, limit=10_000))]


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_passages_include_headings_for_any_newline_and_bom(tmp_path, bom, newline):
    (tmp_path / "BOOK.MD").write_bytes((bom + HANDBOOK).replace("\n", newline).encode())
    await (memories := open_shared_memories()).load(tmp_path)
    assert await list_passages(memories) == [
        "Handbook > Refunds\nWithin 30 days.",
        "Handbook > Café\nOpens at nine.",
    ]


async def test_reload_updates_a_document_but_not_another_with_the_same_name(store, tmp_path):
    files = [tmp_path / "docs" / directory / "README.md" for directory in ("a", "ab")]
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_text(HANDBOOK, encoding="utf-8")
    await (memories := open_shared_memories(store)).load(tmp_path / "docs")
    files[0].write_text(HANDBOOK.replace("30", "60"), encoding="utf-8")
    assert await memories.load(files[0]) == {str(files[0]): 2}
    actual = {record.source: record.text[-8:] for record in await memories.search("refund")}
    assert actual == {str(files[0]): "60 days.", str(files[1]): "30 days."}
    assert await memories.unload(files[0].parent) == 2
    assert await memories.documents() == {str(files[1]): 2}


async def test_reload_as_untrusted_taints_every_passage():
    await (memories := open_shared_memories()).add_document(HANDBOOK, source="wiki")
    await memories.add_document(HANDBOOK, source="wiki", untrusted=True)
    assert [record.taint for record in await memories.list(documents=True)] == [
        ("document wiki",)
    ] * 2


async def test_directory_load_skips_hidden_files_and_unsupported_suffixes(tmp_path):
    (tmp_path / ".git").mkdir()
    for name in ("notes.txt", ".env", ".secret.txt", ".git/log.txt", "key.pem"):
        (tmp_path / name).write_text("Words")
    assert list(await open_shared_memories().load(tmp_path)) == [str(tmp_path / "notes.txt")]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("latin.txt", "café".encode("latin-1"), "latin.txt is not UTF-8"),
        ("utf16.txt", "cafe".encode("utf-16-le"), "utf16.txt is not UTF-8"),
        ("missing.txt", None, "no file or directory"),
    ],
)
async def test_unreadable_file_is_reported_and_nothing_is_stored(tmp_path, name, data, message):
    (tmp_path / "valid.txt").write_text("Words")
    if data:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(lw.ConfigError, match=message):
        await (memories := open_shared_memories()).load(tmp_path / "valid.txt", tmp_path / name)
    assert await memories.documents() == {}


@pytest.mark.parametrize(
    "code",
    ["````\n```\n# a\n```\n````", "```\n~~~^^\n# a\n```", "```ls``` lists.", "- ```\n  # a\n  ```"],
)
async def test_code_block_ends_only_at_its_own_fence(code):
    memories = open_shared_memories()
    await memories.add_document(f"# A\n{code}\n## B\nText", source="notes")
    assert await list_passages(memories) == [f"A\n{code}", "A > B\nText"]


async def test_terminal_colour_codes_are_removed():
    memories = open_shared_memories()
    await memories.add_document("Build \x1b[1;32mpassed\x1b[0m", source="log")
    assert [found.text for found in await memories.search("passed")] == ["Build passed"]


async def test_html_is_converted_to_text(tmp_path):
    pytest.importorskip("html_to_markdown")
    page = "<title>T</title><script>track()</script><h1>Rules</h1><p>Tea &amp; cake are free.</p>"
    (tmp_path / "rules.html").write_text(page)
    await (memories := open_shared_memories()).load(tmp_path)
    assert await list_passages(memories) == ["Rules\nTea & cake are free."]


async def test_pdf_is_loaded_and_corrupt_pdf_is_reported(tmp_path):
    pytest.importorskip("pypdfium2")
    (file := tmp_path / "rules.pdf").write_bytes(PDF)
    await (memories := open_shared_memories()).load(file)
    assert await list_passages(memories) == ["Parking free"]
    file.write_bytes(PDF[:40])
    with pytest.raises(lw.ConfigError, match=r"rules\.pdf cannot be read as a PDF"):
        await memories.load(file)


def build_pdf(page_count, operators):
    """Return a PDF whose pages share one compressed content stream."""
    pytest.importorskip("pypdfium2")
    stream = zlib.compress(b"BT /F 12 Tf 9 99 Td %s ET" % operators)
    header = b"<</Length %d/Filter/FlateDecode>> stream\n" % len(stream)
    pages = b"[%s]/Count %d" % (b"3 0 R " * page_count, page_count)
    data = PDF.replace(b"[3 0 R]/Count 1", pages)
    return re.sub(rb"(?s)<</Length.*ET", lambda _: header + stream, data)


@pytest.mark.parametrize(
    ("page_count", "operator_count", "message"),
    [(9000, 2000, r"limit of 1\.5 s"), (10_001, 1, "limit is 10,000")],
)
async def test_pdf_that_exceeds_a_limit_is_refused_and_nothing_is_stored(
    tmp_path, page_count, operator_count, message
):
    (tmp_path / "a.txt").write_text("Words")
    data = build_pdf(page_count, b"(a) Tj 0 -1 Td " * operator_count)
    padding = b" " * (2**20 - len(data))
    (tmp_path / "b.pdf").write_bytes(data.replace(b"trailer", padding + b"trailer"))
    with pytest.raises(lw.ConfigError, match=rf"b\.pdf.*{message}"):
        await (memories := open_shared_memories()).load(tmp_path)
    assert await memories.documents() == {}


async def test_distinct_pages_extend_the_cpu_limit_up_to_a_maximum(tmp_path, monkeypatch):
    pytest.importorskip("pypdfium2")
    monkeypatch.setattr("loopwright.extensions.memory.documents._PDF_FIRST_MB_SECONDS", 0.1)
    letterhead = zlib.compress(b"0 0 m 1 2 3 4 5 6 c S " * 3000)
    contents = [b"/Filter/FlateDecode>>stream\n%s" % letterhead]
    contents += [b">>stream\nBT /F 12 Tf 9 99 Td (Letter%d) Tj ET" % index for index in range(200)]
    objects = b"".join(
        b"%d 0 obj <<%s\nendstream endobj\n" % item for item in enumerate(contents, 100)
    )
    resources = b"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    for index in range(200):
        page = b"/Type/Page/Parent 2 0 R/Contents[100 0 R %d 0 R]%s" % (101 + index, resources)
        objects += b"%d 0 obj <<%s>> endobj\n" % (500 + index, page)
    references = b" ".join(b"%d 0 R" % (500 + index) for index in range(200))
    data = PDF.replace(b"[3 0 R]/Count 1", b"[%s]/Count 200" % references)
    (tmp_path / "a.pdf").write_bytes(data.replace(b"trailer", objects + b"trailer"))
    await (memories := open_shared_memories()).load(tmp_path)
    assert len(set(" ".join(await list_passages(memories)).split())) == 200
    monkeypatch.setattr("loopwright.extensions.memory.documents._PDF_EXTRA_SECONDS", 0.01)
    with pytest.raises(lw.ConfigError, match="exceeded the limit"):
        await open_shared_memories().load(tmp_path)


async def test_long_pdf_is_loaded_and_keeps_a_hyphen_at_a_line_end(tmp_path):
    (tmp_path / "a.pdf").write_bytes(build_pdf(2000, b"(Part AB-) Tj 0 -14 Td (CD) Tj"))
    await (memories := open_shared_memories()).load(tmp_path)
    assert set(" ".join(await list_passages(memories)).split()) == {"Part", "AB-CD"}


@given(st.lists(st.sampled_from(["\n", "\n\n", ". ", " ", "\n# ", "\n## ", "\n```\n", "x" * 500])))
def test_chunking_preserves_every_word_and_limits_passage_size(fragments):
    text = "".join(f"w{index}w {fragment}" for index, fragment in enumerate(fragments))

    async def split_document():
        await (memories := open_shared_memories()).add_document(text, source="text")
        return await list_passages(memories)

    passages = asyncio.run(split_document())
    assert set(re.findall(r"w\d+w", " ".join(passages))) == set(re.findall(r"w\d+w", text))
    assert all(len(passage) < 1100 for passage in passages)


async def test_long_paragraph_splits_at_full_width_punctuation_but_not_inside_a_url():
    memories = lw.Memories(lw.Store(), user="u", embeddings=None)
    url, question = "https://shop.test/find?item=" + "7" * 60, "好" * 70 + "\uff1f"
    await memories.add_document(f"{question * 11}{url}{question * 12}", source="notes")
    passages = await list_passages(memories)
    assert all(text.endswith("\uff1f") for text in passages)
    assert any(url in text for text in passages)
