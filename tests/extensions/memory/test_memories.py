import asyncio
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopwright as lw
from tests.support.stores import durable_url, store  # noqa: F401

# ruff: noqa: F811


def open_memories(store, user="u"):
    return lw.Memories(store, user=user, shared=user is None, embeddings=None)


def get_texts(records):
    return [record.text for record in records]


async def test_empty_store_returns_no_memories(store):
    memories = open_memories(store)
    assert [await memories.list(), await memories.search("dog"), await memories.documents()] == [
        [],
        [],
        {},
    ]
    assert await memories.clear() == 0


async def test_user_reads_own_and_shared_memories_and_modifies_only_own(store):
    memories, other_memories, shared_memories = (
        open_memories(store),
        open_memories(store, "U"),
        open_memories(store, None),
    )
    secret = await other_memories.add("Their dog is Rex.")
    rule = await shared_memories.add("No dog may enter.")
    await memories.add("My dog is Biscuit.")
    assert set(get_texts(await memories.search("dog"))) == {
        "My dog is Biscuit.",
        "No dog may enter.",
    }
    assert get_texts(await shared_memories.search("dog")) == ["No dog may enter."]
    assert get_texts(await memories.list()) == ["My dog is Biscuit."]
    for other_record in (secret, rule):
        with pytest.raises(lw.UnknownMemory):
            await memories.delete(other_record.id)
        with pytest.raises(lw.UnknownMemory):
            await memories.add("Mine now.", replaces=other_record.id)
    assert await memories.clear() == 1
    assert [await other_memories.list(), await shared_memories.list()] == [[secret], [rule]]


@pytest.mark.parametrize("scope", [{}, {"user": None}, {"user": ""}, {"user": "u", "shared": True}])
def test_missing_user_does_not_default_to_shared(scope):
    with pytest.raises(lw.ConfigError):
        lw.Memories(lw.open_store(), **scope)


async def test_replacing_a_fact_is_idempotent(store):
    memories = open_memories(store)
    old_record = await memories.add("Lives in Lisbon.")
    new_record = await memories.add("Lives in Porto.", replaces=old_record.id)
    assert await memories.add("Lives in Porto.", replaces=old_record.id) == new_record
    assert await memories.add("Lives in Porto.", replaces=new_record.id) == new_record
    assert get_texts(await memories.search("lives Lisbon")) == ["Lives in Porto."]


TEXT_BY_QUERY = {
    "猫": "我养了一只猫,叫小白。",
    "東京に行く": "来週は東京タワーで会議があります",
    "กาแฟ": "ฉันชอบดื่มกาแฟตอนเช้า",
    "서울": "저는 서울에서 살아요",
    "किताब": "मुझे किताबें पसंद हैं",
    "собаку": "Моя собака любит снег",
    "القهوة": "أحب قهوة الصباح",
    "creme brulee": "Adore la crème brûlée",
    "a.b@example.com?": "Write to a.b@example.com",
    'NEAR("x-ray" OR *) AND ^:; -- \' ? % \\': "Had an x-ray in June",
}


async def test_keyword_search_supports_any_script_and_punctuation(store):
    memories = open_memories(store)
    for text in TEXT_BY_QUERY.values():
        await memories.add(text)
    for query, text in TEXT_BY_QUERY.items():
        assert get_texts(await memories.search(query)) == [text]


@given(st.text(st.characters(), max_size=60).filter(str.strip))
def test_any_text_can_be_stored_and_searched(text):
    async def store_and_search():
        memories = open_memories(lw.open_store())
        stored_record = await memories.add(f"marker {text}")
        assert [record.id for record in await memories.search(f"{text} marker")] == [
            stored_record.id
        ]

    asyncio.run(store_and_search())


async def test_nul_and_lone_surrogates_are_sanitized_on_every_database(store):
    await open_memories(store).add("nul \0 half \ud83d ? %s", taint=["\0"])
    assert get_texts(await open_memories(store).search("half \0\ud83d")) == [
        "nul \ufffd half \ufffd ? %s"
    ]


@pytest.mark.parametrize("text", ["", " \n", "x" * 2001])
async def test_empty_or_oversized_fact_is_rejected(text):
    with pytest.raises(lw.ConfigError, match="1 to 2000 characters"):
        await open_memories(lw.open_store()).add(text)


async def test_search_intersects_terms_that_exceed_the_postings_limit(store):
    padding = " ".join(f"absent{index}" for index in range(46))  # 48 terms get 250 postings each.
    lines = [f"{word} {index}" for word in ("red", "shoes") for index in range(300)]
    lines = [*lines, "red shoes", "red wool", *[f"{line}x" for line in lines], "blue wool"]
    lines += [f"wool {index}" for index in range(60)]  # More than the 50 scored candidates.
    await open_memories(store).add_document(
        "\n".join(f"# {line}" for line in lines), source="stock"
    )
    assert get_texts(await open_memories(store).search(f"red shoes {padding}", limit=1)) == [
        "red shoes"
    ]
    assert get_texts(await open_memories(store).search(f"red wool {padding}", limit=1)) == [
        "red wool"
    ]


async def test_delete_user_removes_rows_from_every_table(store):
    await open_memories(store).add("Has a dog.")
    await open_memories(store).add_document("Some words.", source="notes")
    await open_memories(store, "other").add("Has a cat.")
    await store.delete_user("u")

    def count_rows(tx):
        tables = ("lw_memories", "lw_memory_words", "lw_memory_owners")
        return [tx.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables]

    assert await store.database.read(count_rows) == [1, 1, 1]
    assert get_texts(await open_memories(store, "other").search("cat")) == ["Has a cat."]


async def test_delete_user_erases_terms_from_the_database_file(tmp_path):
    store = lw.open_store(f"sqlite:///{tmp_path / 'runs.db'}")
    await open_memories(store, "user-zq").add("Takes xylometazolin.")
    await open_memories(store, "other").add("Has a cat.")
    await store.delete_user("user-zq")
    store.close()
    data = b"".join(file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
    assert b"Has a cat." in data
    assert b"xylometazol" not in data and b"user-zq" not in data


@pytest.mark.parametrize("operation", ["delete", "replace", "clear", "unload", "update_document"])
async def test_deleted_memory_is_erased_from_the_files_of_an_open_store(tmp_path, operation):
    store = lw.open_store(tmp_path / "runs.db")
    memories, text = open_memories(store), "Takes xylometazolin."
    await open_memories(store, "other").add("Has a cat.")
    if operation in ("unload", "update_document"):
        await memories.add_document(text, source="notes")
    else:
        fact = await memories.add(text)
    operations = {
        "delete": lambda: memories.delete(fact.id),
        "replace": lambda: memories.add("Takes nothing.", replaces=fact.id),
        "clear": memories.clear,
        "unload": lambda: memories.unload("notes"),
        "update_document": lambda: memories.add_document("Takes nothing.", source="notes"),
    }
    await operations[operation]()
    data = b"".join((tmp_path / name).read_bytes() for name in ("runs.db", "runs.db-wal"))
    store.close()
    assert b"Has a cat." in data
    assert b"xylometazol" not in data


WRITER_SCRIPT = """
import asyncio, sys, loopwright as lw
async def main():
    memories = lw.Memories(sys.argv[1], user="u", embeddings=None)
    facts = [(index, name) for index in range(5) for name in sys.argv[2:]]
    print(flush=True), input()
    await asyncio.gather(*[memories.add(f"Fact {index} of {name}") for index, name in facts])
asyncio.run(main())
"""


async def test_concurrent_processes_create_tables_once_and_lose_no_writes(durable_url):
    command = [sys.executable, "-c", WRITER_SCRIPT, durable_url, "all"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([*command, name], **pipes) for name in "xyz"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    assert [(writer.communicate(), writer.returncode)[1] for writer in writers] == [0, 0, 0]
    assert len(await open_memories(durable_url).search("fact", limit=100)) == 20
