"""Tables, arrays, rows, images and other objects as tool results."""

import asyncio
import dataclasses
import io
import itertools
import json
import re
import sqlite3
import subprocess
import sys
import threading
from collections import OrderedDict, deque, namedtuple
from contextlib import closing
from datetime import date
from decimal import Decimal
from types import MappingProxyType, SimpleNamespace
from typing import Any
from xml.dom import minidom

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image
from sqlalchemy import orm

import loopwright as lw
from loopwright.content import content_of
from loopwright.testing import ScriptedModel, call
from tests.support.scripts import get_tool_results, run_tool_calls

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
TIME = "2027-01-02T03:04:05.000000006"

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class DataclassBox:
    content: Any


class ModelBox(pydantic.BaseModel):
    content: Any


class StructBox(msgspec.Struct):
    content: Any


class Account(pydantic.BaseModel):
    user_name: str = pydantic.Field(serialization_alias="userName")
    password: pydantic.SecretStr
    token: str = pydantic.Field(exclude=True)
    avatar: bytes = b""


class Base(orm.DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "products"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str]


class Client:
    def __init__(self):
        self.api_key = "s3cret"


async def get_result(value, **options):
    [result] = await run_tool_calls(call("get"), lw.tool(lambda: value, name="get", **options))
    return result


def build_table(columns, *rows):
    return {"columns": columns, "rows": list(rows)}


def select_row(sql, *values):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute(sql, values).fetchone()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.DataFrame({"a": [2**60 + 1], "b": [0.5]}), build_table(["a", "b"], [2**60 + 1, 0.5])),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), build_table(["a", "a"], [1, 2])),
        (pd.DataFrame({"a": [1]}, index=["x"]), build_table(["index", "a"], ["x", 1])),
        (pd.DataFrame({"a": []}), build_table(["a"])),
        (
            pd.DataFrame({"a": ["x"], "b": [0], "c": [3]}).groupby(["a", "b"])["c"].sum(),
            build_table(["a", "b", "c"], ["x", 0, 3]),
        ),
        (pd.Series([1, None], dtype="Int64"), build_table(["value"], [1], [None])),
        (pd.Series(pd.to_datetime([TIME, None])), build_table(["value"], [TIME], [None])),
        (pd.Series([1.5, None]), build_table(["value"], [1.5], ["NaN"])),
        (pd.Series([1], pd.array([None], "Int64")), build_table(["index", "value"], [None, 1])),
        (date(2027, 1, 2), "2027-01-02"),
        (pd.Index(range(200)), list(range(200))),
        (pd.Categorical(["a", "b"]), ["a", "b"]),
        (pl.DataFrame({"a": [[1, 2]], "b": [None]}), build_table(["a", "b"], [[1, 2], None])),
        (pl.LazyFrame({"day": [date(2027, 1, 2)]}), build_table(["day"], ["2027-01-02"])),
        (pl.Series("n", [Decimal("1.10")]), build_table(["n"], ["1.10"])),
        (
            pl.Series("t", np.array([TIME], "datetime64[ns]")),
            build_table(["t"], [TIME.replace("T", " ")]),
        ),
        (np.arange(2000).reshape(2, -1), [list(range(1000)), list(range(1000, 2000))]),
        (np.array([TIME], "datetime64[ns]"), [TIME]),
        (np.array([(1, "x")], [("id", int), ("name", "U1")]), [{"id": 1, "name": "x"}]),
        (np.ma.masked_equal([1, 2], 2), [1, None]),
        ({np.int64(1): np.bool_(True), (1, 2): np.longdouble(2)}, {"1": True, "[1,2]": "2.0"}),
        ([select_row("SELECT 1 AS id, 'pot' AS name")], [{"id": 1, "name": "pot"}]),
        (select_row("SELECT 1 AS id, 2 AS id"), [["id", 1], ["id", 2]]),
        (Product(id=1, name="pot"), {"id": 1, "name": "pot"}),
        (Pair(1, 2), {"left": 1, "right": 2}),
        ({"a": 1}.items(), [["a", 1]]),
        (range(3), [0, 1, 2]),
        (DataclassBox(float("inf")), {"content": "Infinity"}),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_value_reaches_the_model_as_json(value, expected):
    assert json.loads((await get_result(value)).text) == expected


async def test_sqlalchemy_results_keep_their_column_names():
    engine = sa.create_engine("sqlite://")
    with engine.connect() as connection:
        query = sa.text("SELECT 1 AS id, 'pot' AS name")
        values = [
            connection.execute(query),
            connection.execute(query).all(),
            connection.execute(query).mappings(),
        ]
        assert json.loads(content_of(values)[0]) == [[{"id": 1, "name": "pot"}]] * 3
        assert content_of(connection.scalars(query))[0] == "[1]"
    engine.dispose()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("sql", "expected"),
    [("SELECT 1 AS id", build_table(["id"], [1])), ("CREATE TABLE t (a)", {"row_count": -1})],
)
async def test_cursor_is_read_on_the_thread_that_created_it(sql, expected):
    def run_query():
        return sqlite3.connect(":memory:").execute(sql)

    [result] = await run_tool_calls(call("run_query"), run_query)
    assert json.loads(result.text) == expected


async def test_large_frame_is_stored_whole_and_can_be_searched():
    frame = pd.DataFrame({"body": [f"parcel P{index}X" for index in range(20_000)]})

    def search_result(request):
        result_id = re.search(r'id="(\w+)"', request.messages[-1].text)[1]
        return call("read_result", id=result_id, search="P10000X")

    model = ScriptedModel(call("get"), search_result, "done")
    result = await lw.Agent(model, tools=[lw.tool(lambda: frame, name="get")]).run("go")
    table, matches = get_tool_results(result)
    assert len(json.loads(table.text)["rows"]) == 20_000
    assert "[offset" in matches.text


async def test_figure_is_attached_once_with_its_axes():
    figure = Figure(figsize=(1, 1))
    result = await get_result({"figure": figure, "axes": figure.subplots(2)})
    assert [media.type for media in result.media] == ["image/png"]
    assert result.text.count("(attachment 1: image/png)") == 3


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "LA", "CMYK", "I;16"])
async def test_pil_image_is_attached(mode):
    [media] = (await get_result(Image.new(mode, (3, 2)))).media
    assert Image.open(io.BytesIO(media.data)).size == (3, 2)


@pytest.mark.parametrize("mode", ["F", "I"])
async def test_32_bit_image_is_scaled_to_its_range(mode):
    image = Image.new(mode, (2, 1), -5)
    image.putpixel((1, 0), 1015)
    [media] = (await get_result(image)).media
    assert Image.open(io.BytesIO(media.data)).tobytes() == bytes([0, 255])


async def test_stat_result_and_dom_node_keep_their_data(tmp_path):
    (path := tmp_path / "a.xml").write_text("<a>b</a>")
    element = minidom.parseString(path.read_text()).documentElement
    result = await get_result([path.stat(), element])
    status, xml = json.loads(result.text)
    assert (status["st_size"], xml) == (8, "<a>b</a>")


async def test_nested_media_is_attached_in_order():
    result = await get_result({"a": [lw.Media(PNG, "a.png")], "b": DataclassBox(io.BytesIO(PNG))})
    assert result.media == (lw.Media(PNG, "a.png"), lw.Media(PNG))
    assert json.loads(result.text) == {
        "a": ["(attachment 1: a.png)"],
        "b": {"content": "(attachment 2: image/png)"},
    }


@pytest.mark.parametrize("avatar", [b"", PNG])
async def test_pydantic_aliases_secrets_and_exclusions_apply(avatar):
    account = Account(user_name="ada", password="s3cret", token="s3cret", avatar=avatar)
    result = await get_result([account])
    assert '"userName":"ada"' in result.text and "s3cret" not in result.text
    assert len(result.media) == bool(avatar)


@pytest.mark.parametrize(
    "value", [Client(), {"a": [Client()]}, {Client(): 1}, ModelBox(content=Client())]
)
async def test_object_without_a_representation_is_an_error(value):
    result = await get_result(value, read_only=True)
    assert result.status == "error" and "type Client" in result.text
    assert "0x" not in result.text and "s3cret" not in result.text


async def test_write_with_an_unreadable_result_is_reported_as_completed_and_not_repeated():
    sent_messages = []

    def send(text: str):
        sent_messages.append(text)
        return Client()

    model = ScriptedModel(call("send", text="hi"), call("send", text="hi"))
    result = await lw.Agent(model, tools=[send]).run("go")
    assert re.search("send ran.*do not repeat", get_tool_results(result)[0].text, re.DOTALL)
    assert sent_messages == ["hi"] and result.pending


@pytest.mark.parametrize("value", [itertools.repeat(0), np.broadcast_to(0, (10**6, 10**6))])
async def test_unbounded_result_is_an_error(value):
    assert "at most 5,000,000 values" in (await get_result(value)).text


async def test_async_tool_result_is_converted_off_the_event_loop():
    class Tensor:
        def tolist(self):
            return threading.get_ident()

    async def get():
        await asyncio.sleep(0)
        return {"a": [DataclassBox(Tensor())]}

    [result] = await run_tool_calls(call("get"), get)
    assert json.loads(result.text)["a"][0]["content"] != threading.get_ident()


def test_conversion_is_imported_only_for_objects_and_imports_no_data_library():
    program = """
import sys
from loopwright.content import content_of
for value in ("text", None, {"a": [1, 2.5, True, None]}, list(range(10_000))):
    content_of(value)
assert "loopwright.content.objects" not in sys.modules
content_of({1})
assert not {"numpy", "pandas", "polars", "PIL", "matplotlib"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


LEAF_BUILDERS = [
    lambda token: token,
    str.encode,
    lambda token: {token: None},
    lambda token: lw.Media(PNG, token),
    lambda token: PNG + token.encode(),
    lambda token: np.array(["a"] * 600 + [token] + ["a"] * 600),
    lambda token: pd.DataFrame({"text": ["a"] * 40 + ["b" * 60 + token] + ["a"] * 40}),
    lambda token: pd.DataFrame({token: [1]}),
    lambda token: pd.Series([1], index=[token]),
    lambda token: pl.DataFrame({"text": ["a"] * 40 + ["b" * 60 + token] + ["a"] * 40}),
    lambda token: pl.Series(token, [1]),
    lambda token: select_row("SELECT ? AS name, 1 AS name", token),
    lambda token: Product(id=1, name=token),
    lambda token: {f"image-{token}": Image.new("RGB", (2, 2))},
    lambda token: {f"image-{token}": Figure(figsize=(0.1, 0.1))},
    lambda token: ModelBox(content=[pd.Series([token]), lw.Media(PNG)]),
    lambda token: ModelBox(content=[pd.Series([token]), PNG]),
]
CONTAINER_BUILDERS = [
    list,
    tuple,
    deque,
    iter,
    lambda items: dict(enumerate(items)),
    lambda items: dict(zip([1, "1", None], items, strict=False)),
    lambda items: OrderedDict(enumerate(items)).values(),
    lambda items: MappingProxyType(dict(enumerate(items))),
    lambda items: Pair(items[0], items[1:]),
    lambda items: SimpleNamespace(items=items),
    lambda items: pd.Series([DataclassBox(item) for item in items]),
    DataclassBox,
    StructBox,
]
VALUE_PLANS = st.recursive(
    st.sampled_from(LEAF_BUILDERS),
    lambda plans: st.tuples(
        st.sampled_from(CONTAINER_BUILDERS), st.lists(plans, min_size=1, max_size=3)
    ),
    max_leaves=8,
)


def build_value(plan, tokens):
    """Build the value of `plan`, and append the unique token of each leaf to `tokens`."""
    if callable(plan):
        tokens.append(f"token{len(tokens)}x")
        return plan(tokens[-1])
    build_container, plans = plan
    return build_container([build_value(child_plan, tokens) for child_plan in plans])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(VALUE_PLANS)
def test_no_value_is_lost(plan):
    tokens = []
    text, media = content_of(build_value(plan, tokens))
    content = text + "".join(f"{item.name}{item.data!r}" for item in media)
    assert [token for token in tokens if token not in content] == []
    assert sum(b"IHDR" in item.data and b"IDAT" in item.data for item in media) == text.count(
        "image-"
    )
    assert " at 0x" not in text and "Media(" not in text and "x89PNG" not in text


async def test_async_tool_can_return_an_sqlite_cursor():
    with closing(sqlite3.connect(":memory:")) as connection:

        async def run_query():
            return [{1}, connection.execute("SELECT 1 AS id")]

        [result] = await run_tool_calls(call("run_query"), run_query)
    assert json.loads(result.text) == [[1], build_table(["id"], [1])]


def test_text_that_quotes_an_address_is_kept():
    class Report:
        def __str__(self):
            return "Failed in <Pool object at 0x7f12>."

    values = [Report(), OSError("<Connection object at 0x7f12>: refused"), TimeoutError()]
    assert json.loads(content_of(values)[0]) == [*map(str, values[:2]), "TimeoutError"]


def test_to_dict_is_ignored_unless_an_instance_can_call_it_without_arguments():
    class Options(dict):
        def to_dict(self, orient): ...

    class MessageMeta(type):
        def to_dict(cls, instance): ...

    class Message(metaclass=MessageMeta):
        def __str__(self):
            return "id: 1"

    assert json.loads(content_of([Options(a=1), Message()])[0]) == [{"a": 1}, "id: 1"]


def test_attrs_repr_options_apply_to_fields():
    class Card:
        __attrs_attrs__ = (
            SimpleNamespace(name="owner", repr=True),
            SimpleNamespace(name="number", repr=lambda number: number[-2:]),
            SimpleNamespace(name="pin", repr=False),
        )
        owner, number, pin = "ada", "1234", "0000"

    assert json.loads(content_of(Card())[0]) == {"owner": "ada", "number": "34"}


def test_query_and_detached_entity_are_converted():
    engine = sa.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add(product := Product(name="pot"))
        assert json.loads(content_of(session.query(Product))[0]) == [{"id": 1, "name": "pot"}]
        session.commit()
    engine.dispose()
    assert json.loads(content_of(product)[0]) == {"id": 1, "name": "(not loaded)"}


def test_to_dict_of_a_dataclass_entity_replaces_its_columns():
    class User(orm.MappedAsDataclass, Base):
        __tablename__ = "users"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        password_hash: orm.Mapped[str]

        def to_dict(self):
            return {"id": self.id}

    assert content_of(User(id=1, password_hash="s3cret"))[0] == '{"id":1}'
