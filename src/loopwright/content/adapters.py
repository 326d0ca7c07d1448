"""Adapters that turn tables, arrays, rows and images into simpler values.

A class is recognised by its name or its methods, so its library is never imported.
"""

import dataclasses
import inspect
import io
import math
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from functools import lru_cache
from operator import attrgetter, methodcaller
from typing import Any

from loopwright.errors import ConfigError
from loopwright.messages import MAX_MEDIA_BYTES, Media

MAX_VALUE_COUNT = 5_000_000

type Adapter = Callable[[Any], Any]


class Fields(list[tuple[Any, Any]]):
    """The `(name, value)` pairs of a record. Unlike in a dict, a name may repeat."""


def check_value_count(value_count: int) -> None:
    """Raise `ConfigError` if `value_count` exceeds `MAX_VALUE_COUNT`."""
    if value_count > MAX_VALUE_COUNT:
        raise ConfigError(
            f"A result may contain at most {MAX_VALUE_COUNT:,} values. Filter or aggregate it."
        )


def _read_attributes(value: Any, names: Iterable[str]) -> Fields:
    return Fields([(name, getattr(value, name)) for name in names])


def _adapt_pandas_frame(frame: Any) -> dict[str, Any]:
    check_value_count(frame.size)
    index, columns = frame.index, list(frame.items())
    is_named = any(name is not None for name in index.names)
    if is_named or not index.equals(frame.reset_index(drop=True).index):
        levels = map(index.get_level_values, range(index.nlevels))
        columns[:0] = [("index" if level.name is None else level.name, level) for level in levels]
    rows = zip(*(values for _, values in columns), strict=True)
    return {"columns": [name for name, _ in columns], "rows": rows}


def _adapt_polars_frame(frame: Any) -> dict[str, Any]:
    check_value_count(math.prod(frame.shape))
    columns = [
        # Python's datetime and timedelta have no nanoseconds.
        column.dt.to_string() if getattr(column.dtype, "time_unit", "") == "ns" else column
        for column in frame.get_columns()
    ]
    rows = zip(*(column.to_list() for column in columns), strict=True)
    return {"columns": frame.columns, "rows": rows}


def _adapt_numpy_value(value: Any) -> Any:
    """Adapt an array or scalar `value`. `tolist` drops field names and turns times into ints."""
    check_value_count(value.size)
    if not (value.dtype.names or value.dtype.char in "mMgG"):  # g and G are long doubles.
        return value.tolist()
    if value.ndim:
        return list(value)
    return {name: value[name] for name in value.dtype.names} if value.dtype.names else str(value)


def _adapt_named_row(row: Any) -> Any:
    """Adapt a named tuple, or a SQLAlchemy row, whose `_asdict` would drop a repeated name."""
    return Fields(zip(row._fields, row, strict=True)) if hasattr(row, "_fields") else row._asdict()


def _adapt_struct_sequence(value: Any) -> Fields:
    """Adapt a named tuple that is defined in C, such as the result of `os.stat`."""
    members = vars(type(value)).items()
    return _read_attributes(
        value, (name for name, item in members if inspect.ismemberdescriptor(item))
    )


def _adapt_cursor(cursor: Any) -> Any:
    """Adapt a DB-API cursor or a SQLAlchemy result."""
    description = getattr(cursor, "description", ())
    if description is None or not getattr(cursor, "returns_rows", True):
        return {"row_count": cursor.rowcount}
    rows = (row for row in cursor)  # `iter` would return the cursor itself.
    return {"columns": [column[0] for column in description], "rows": rows} if description else rows


def _adapt_attrs_instance(value: Any) -> Fields:
    """Return the fields of `value`, applying each `repr` setting, which may mask a secret."""
    fields = Fields()
    for field in value.__attrs_attrs__:
        if field.repr:
            item = getattr(value, field.name)
            fields.append((field.name, field.repr(item) if callable(field.repr) else item))
    return fields


def _adapt_entity(entity: Any) -> Fields:
    """Adapt a SQLAlchemy entity. After its session closes, it cannot load an expired column."""
    mapper, state = entity.__mapper__, entity._sa_instance_state
    names = mapper.column_attrs.keys()
    if not state.detached:
        return _read_attributes(entity, names)
    key_names = (mapper.get_property_by_column(column).key for column in mapper.primary_key)
    values = dict(zip(key_names, state.identity, strict=True)) | state.dict
    return Fields([(name, values.get(name, "(not loaded)")) for name in names])


def _adapt_django_model(instance: Any) -> Fields:
    """Return the loaded fields and annotations of `instance`, except for a password hash."""
    names = [name for name in vars(instance) if not name.startswith("_") and name != "password"]
    return _read_attributes(instance, names)


def _adapt_response(response: Any) -> dict[str, Any]:
    is_text = "charset=" in response.headers.get("content-type", "")
    return {"status": response.status_code, "body": response.text if is_text else response.content}


def _read_file(file: Any) -> Any:
    if len(data := file.read(MAX_MEDIA_BYTES + 1)) > MAX_MEDIA_BYTES:
        raise ConfigError(f"A file in a result may have at most {MAX_MEDIA_BYTES >> 20} MB.")
    return data


def _serialize_element(element: Any) -> Any:
    if hasattr(element, "toxml"):  # minidom's class has the same package and name as ElementTree's.
        return element.toxml()
    from xml.etree.ElementTree import tostring

    return tostring(element, encoding="unicode")


def _render_figure(figure: Any) -> Media:
    figure.savefig(buffer := io.BytesIO(), format="png", bbox_inches="tight")
    return Media(buffer.getvalue())


def _render_image(image: Any) -> Media:
    # A photograph would be several times larger as a PNG.
    image_format = "JPEG" if image.format in ("JPEG", "MPO") else "PNG"
    if image.mode in ("CMYK", "YCbCr", "HSV", "LAB", "RGBX"):
        image = image.convert("RGB")
    elif image.mode in ("F", "I"):  # PNG has no 32-bit samples, so their range becomes 0 to 255.
        minimum, maximum = image.getextrema()
        scale = 255 / ((maximum - minimum) or 1)
        image = image.point(lambda sample: (sample - minimum) * scale).convert("L")
    elif image.has_transparency_data:
        image, image_format = image.convert("RGBA"), "PNG"
    image.save(buffer := io.BytesIO(), image_format, quality=95)
    return Media(buffer.getvalue())


_ADAPTERS_BY_CLASS: dict[str, Adapter] = {
    "pandas.DataFrame": _adapt_pandas_frame,
    "pandas.Series": lambda series: series.to_frame(
        "value" if series.name is None else series.name
    ),
    "pandas.Timestamp": methodcaller("isoformat"),
    "pandas.Timedelta": methodcaller("isoformat"),
    "pandas.NaTType": lambda _: None,
    "pandas.NAType": lambda _: None,
    "polars.DataFrame": _adapt_polars_frame,
    "polars.LazyFrame": methodcaller("collect"),
    "polars.Series": lambda series: series.to_frame(series.name or "value"),
    "numpy.ndarray": _adapt_numpy_value,
    "numpy.generic": _adapt_numpy_value,
    "matplotlib.Figure": _render_figure,
    "matplotlib.Artist": methodcaller("get_figure", root=True),  # Axes, or what they plotted.
    "PIL.Image": _render_image,
    "sqlite3.Row": lambda row: Fields(zip(row.keys(), row, strict=True)),
    "asyncpg.Record": lambda row: Fields(row.items()),
    "asyncpg.Path": attrgetter("points"),
    "django.Model": _adapt_django_model,
    "django.QuerySet": iter,
    "django.RawQuerySet": iter,
    "django.BaseManager": methodcaller("all"),
    "django.MultiValueDict": lambda mapping: Fields(mapping.lists()),
    **dict.fromkeys(("requests.Response", "httpx.Response", "httpx2.Response"), _adapt_response),
    "xml.Element": _serialize_element,
    "xml.Node": methodcaller("toxml"),
    "re.Match": lambda match: {"match": match[0], "span": match.span(), "groups": match.groups()},
    "sqlalchemy.Query": iter,
    "collections.UserString": str,
    "enum.Enum": attrgetter("value"),
    "types.SimpleNamespace": lambda namespace: Fields(vars(namespace).items()),
    "_io.BytesIO": methodcaller("getvalue"),
    "_io.StringIO": methodcaller("getvalue"),
    "_io._BufferedIOBase": _read_file,
    "builtins.bytearray": bytes,
    "builtins.memoryview": lambda view: bytes(view) if view.itemsize == 1 else view.tolist(),
}
"""By top-level package and class name, because libraries move classes between their modules."""

_ADAPTERS_BY_ATTRIBUTE: dict[str, Adapter] = {
    "__dataclass_fields__": lambda value: _read_attributes(
        value, (field.name for field in dataclasses.fields(value))
    ),
    "__struct_fields__": lambda value: _read_attributes(value, value.__struct_fields__),
    "__attrs_attrs__": _adapt_attrs_instance,
    "_asdict": _adapt_named_row,
    "n_sequence_fields": _adapt_struct_sequence,
    "fetchall": _adapt_cursor,
    "savefig": _render_figure,
    "to_pylist": methodcaller("to_pylist"),  # Arrow tables and arrays.
    "as_py": methodcaller("as_py"),  # Arrow scalars.
    "tolist": methodcaller("tolist"),  # Tensors, and pandas indexes.
    "to_dict": methodcaller("to_dict"),  # xarray, Plotly and many API clients.
    "__mapper__": _adapt_entity,
}


def _has_attribute(value_type: type, name: str) -> bool:
    """Return whether a `value_type` instance has `name`. `to_dict` and `tolist` must be nullary."""
    if name not in ("to_dict", "tolist"):
        return hasattr(value_type, name)
    # A method of the metaclass, such as `to_dict` in proto-plus, is not available on an instance.
    if not any(name in vars(base) for base in value_type.__mro__):
        return False
    if not inspect.isfunction(method := getattr(value_type, name, None)):
        return callable(method)
    try:
        inspect.signature(method, annotation_format=Format.STRING).bind(None)
    except TypeError:
        return False
    return True


@lru_cache(maxsize=1024)
def find_adapter(value_type: type) -> Adapter | None:
    """Return the function that simplifies an instance of `value_type` by one level, if any."""
    # The fields of an ORM class would expose what its `to_dict` omits.
    is_orm_class = hasattr(value_type, "__mapper__") or hasattr(value_type, "_meta")
    if is_orm_class and _has_attribute(value_type, "to_dict"):
        return _ADAPTERS_BY_ATTRIBUTE["to_dict"]
    for base in value_type.__mro__:
        package = str(base.__module__).partition(".")[0]
        if adapter := _ADAPTERS_BY_CLASS.get(f"{package}.{base.__name__}"):
            return adapter
    for attribute, adapter in _ADAPTERS_BY_ATTRIBUTE.items():
        if _has_attribute(value_type, attribute):
            return adapter
    if issubclass(value_type, Mapping):
        return lambda mapping: Fields(mapping.items())
    is_collection = issubclass(value_type, Sequence | Set | ValuesView | Iterator)
    return iter if is_collection and not issubclass(value_type, str) else None
