"""Audio, video, text files and URLs: detection, encoding, rejection, budgets and storage."""

import base64
import copy
import json
import pickle

import pytest
from opentelemetry.sdk.trace import TracerProvider

import loopwright as lw
from loopwright.content import content_of
from loopwright.journal.entries import Compacted
from tests.models.replay import build_chat_stream, build_gemini_stream
from tests.support.provider import Provider, Turn, call

WAV = lw.Media(b"RIFF\x24\0\0\0WAVEfmt " + bytes(100), "call.wav")
FLAC = lw.Media(b"fLaC\0\0\0\x22")
MP4 = lw.Media(b"\0\0\0\x20ftypisom" + bytes(100), "clip.mp4")
CSV = lw.Media("\ufeffcity\nMalmö\n".encode(), "cities.csv")
IMAGE_URL = lw.Media.from_url("https://files.example/cat.png?signature=abc")
PDF_URL = lw.Media.from_url("https://files.example/report.pdf")
AUDIO_URL = lw.Media.from_url("https://files.example/call.mp3")
BUCKET_URL = lw.Media.from_url("gs://bucket/cat.png")
ALL_MEDIA = (WAV, MP4, CSV, IMAGE_URL, PDF_URL)
WAV_BASE64, MP4_BASE64 = (base64.b64encode(media.data).decode() for media in (WAV, MP4))
CSV_TEXT = '<file name="cities.csv">\ncity\nMalmö\n</file>'
WEBM_HEADER = b"\x1aE\xdf\xa3\x9fB\x82\x84webm"


def create_tool(value):
    return lw.tool(lambda: value, name="get_file", read_only=True)


def contains_part(request, part):
    return json.dumps(part) in json.dumps(request.body)


@pytest.mark.parametrize(
    ("data", "name", "expected"),
    [
        (WAV.data, "wrong.mp3", "audio/wav"),
        (b"ID3\4\0\0", "", "audio/mpeg"),
        (b"\xff\xfb\x90\0", "", "audio/mpeg"),
        (b"OggS\0\2", "", "audio/ogg"),
        (b"\0\0\0\x1cftypM4A ", "", "audio/mp4"),
        (MP4.data, "memo.M4A", "audio/mp4"),
        (b"\0\0\0\x14ftypqt  ", "", "video/quicktime"),
        (WEBM_HEADER + b"\x86A_OPUS", "memo.webm", "audio/webm"),
        (WEBM_HEADER + b"\x86A_OPUS\x86V_VP9", "", "video/webm"),
        (b"ID3 tags", "notes.md", "text/plain"),
        (b"let count = 1", "main.ts", "text/plain"),
    ],
)
def test_type_is_detected_from_the_data(data, name, expected):
    assert lw.Media(data, name).type == expected


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"Plain bytes", ""),
        (b"<html>404</html>", "screenshot"),
        (b"<html>404</html>", "call.mp3"),
        (b"<html>404</html>", "report.docx"),
        (b"\0\0\0\x18ftypheic", "photo.heic"),
        ("Malmö".encode("utf-16"), "notes.txt"),
        ("Malmö".encode("cp1252"), "notes.txt"),
        (b" \n", "notes.txt"),
    ],
)
def test_unknown_or_mislabelled_data_is_rejected(data, name):
    with pytest.raises(lw.ConfigError, match="is not a PNG"):
        lw.Media(data, name)


@pytest.mark.parametrize(
    ("url", "mime_type", "expected"),
    [
        ("https://files.example/a%20b.JPG?name=c.pdf", "", ("a b.JPG", "image/jpeg")),
        ("https://files.example/download?id=7", "audio/wav", ("download", "audio/wav")),
        ("https://files.example/@ada/notes.md", "", ("notes.md", "text/plain")),
        ("https://www.youtube.com/watch?v=abc", "", ("watch", "video/mp4")),
    ],
)
def test_url_has_a_name_and_a_type(url, mime_type, expected):
    media = lw.Media.from_url(url, mime_type)
    assert (media.name, media.type, media.url) == (*expected, url)
    assert url not in repr(media)


@pytest.mark.parametrize(
    ("url", "mime_type", "message"),
    [
        ("https://files.example/download", "", "type="),
        ("https://files.example/a.png", "image", "image/png"),
        ("https://ada:hunter2@files.example/a.png", "", "password"),
        ("file:///cat.png", "", "Media.read"),
        (None, "", "must be a str"),
    ],
)
def test_invalid_url_is_rejected(url, mime_type, message):
    with pytest.raises(lw.ConfigError, match=message) as exception_info:
        lw.Media.from_url(url, mime_type)
    assert "hunter2" not in str(exception_info.value)


@pytest.mark.parametrize("media", ALL_MEDIA)
def test_media_is_compared_by_value(media):
    assert len({media, copy.deepcopy(media), pickle.loads(pickle.dumps(media))}) == 1


@pytest.mark.parametrize(
    ("spec", "media", "expected"),
    [
        (
            "anthropic",
            IMAGE_URL,
            {"type": "image", "source": {"type": "url", "url": IMAGE_URL.url}},
        ),
        ("anthropic", PDF_URL, {"type": "document", "source": {"type": "url", "url": PDF_URL.url}}),
        (
            "openai",
            IMAGE_URL,
            {"type": "input_image", "image_url": IMAGE_URL.url, "detail": "auto"},
        ),
        ("openai", PDF_URL, {"type": "input_file", "file_url": PDF_URL.url}),
        ("openai-chat", IMAGE_URL, {"type": "image_url", "image_url": {"url": IMAGE_URL.url}}),
        ("openai-chat", WAV, {"data": WAV_BASE64, "format": "wav"}),
        ("openrouter:a/b", PDF_URL, {"filename": "report.pdf", "file_data": PDF_URL.url}),
        ("openrouter:a/b", MP4, {"url": f"data:video/mp4;base64,{MP4_BASE64}"}),
        ("vllm:qwen", AUDIO_URL, {"type": "audio_url", "audio_url": {"url": AUDIO_URL.url}}),
        ("gemini", WAV, {"inlineData": {"mimeType": "audio/wav", "data": WAV_BASE64}}),
        ("gemini", MP4, {"inlineData": {"mimeType": "video/mp4", "data": MP4_BASE64}}),
        ("gemini", BUCKET_URL, {"fileData": {"mimeType": "image/png", "fileUri": BUCKET_URL.url}}),
    ],
)
@pytest.mark.parametrize("is_result", [False, True])
async def test_accepted_media_is_sent(spec, media, expected, is_result):
    with Provider([call("get_file"), "Done."]) as provider:
        tool = create_tool(media if is_result else "None.")
        agent = lw.Agent(provider.create_model(spec), tools=[tool])
        await agent.run("Go." if is_result else ["Go.", media])
    assert contains_part(provider.requests[1], expected)


async def test_responses_accepts_audio_in_a_tool_result():
    with Provider([call("get_file"), "Done."]) as provider:
        await lw.Agent(provider.create_model("openai"), tools=[create_tool(WAV.data)]).run("Go.")
    expected = {"type": "input_audio", "audio_url": f"data:audio/wav;base64,{WAV_BASE64}"}
    assert contains_part(provider.requests[1], expected)


async def test_text_file_in_a_prompt_is_sent_with_its_name(protocol):
    with Provider(["Done."]) as provider:
        await provider.create_model(protocol).ask(["Go.", CSV])
    source = {"type": "text", "media_type": "text/plain", "data": "city\nMalmö\n"}
    document = {"type": "document", "source": source, "title": "cities.csv"}
    assert contains_part(provider.requests[0], document if protocol == "anthropic" else CSV_TEXT)


def test_text_file_in_a_result_is_passed_to_guards_as_text():
    assert content_of(CSV) == (CSV_TEXT, ())
    assert content_of(["Found.", CSV, WAV]) == (f"Found.\n{CSV_TEXT}", (WAV,))
    assert json.loads(content_of({"file": CSV})[0]) == {"file": CSV_TEXT}


@pytest.mark.parametrize(
    ("spec", "media"),
    [
        *[("anthropic", media) for media in (WAV, MP4, AUDIO_URL, BUCKET_URL)],
        *[("openai", media) for media in (WAV, MP4, AUDIO_URL, BUCKET_URL)],
        *[("openai-chat", media) for media in (FLAC, MP4, AUDIO_URL, PDF_URL)],
    ],
)
async def test_unsupported_media_is_rejected_before_any_request(spec, media):
    with Provider(["Done."]) as provider:
        agent = lw.Agent(provider.create_model(spec), budget=lw.Budget(usd=0.5, tokens=50_000))
        with pytest.raises(lw.ModelError, match=f"does not accept {media.type}"):
            await agent.run(["Go.", media], session="a")
        assert not provider.requests
        assert (await agent.run("Ignore it.", session="a")).output == "Done."


async def test_bedrock_rejects_a_url():
    model = lw.model("bedrock:claude-sonnet-5-6", api_key="test", base_url="http://127.0.0.1:1")
    assert not model.accepts_media(IMAGE_URL, is_result=False)


async def test_fallback_list_selects_the_model_that_accepts_the_media():
    with Provider(["Heard.", "Read."]) as provider:
        gemini_model = provider.create_model("gemini", price=(0.1, 0.1))
        agent = lw.Agent(
            [provider.create_model("anthropic"), gemini_model], budget=lw.Budget(usd=0.5)
        )
        await agent.run(["Listen.", WAV])
        await agent.run("Read.")
    assert [request.protocol for request in provider.requests] == ["gemini", "anthropic"]


async def test_session_continues_on_a_model_that_does_not_accept_its_media(protocol):
    with Provider(["Seen.", "Done."]) as provider:
        agent = lw.Agent(provider.create_model("gemini"))
        await agent.run(["Watch.", MP4], session="a")
        agent = agent.replace(model=provider.create_model(protocol), budget=lw.Budget(usd=1))
        assert (await agent.run("Summarize.", session="a")).output == "Done."
    assert ("left out" in provider.requests[1].prompts[0]) == (protocol != "gemini")


async def test_unsupported_result_is_replaced_by_a_notice():
    with Provider([call("get_file"), "Done."]) as provider:
        await lw.Agent(provider.create_model("anthropic"), tools=[create_tool(WAV)]).run("Go.")
    assert "left out" in provider.requests[1].results[0]


@pytest.mark.parametrize("media", [WAV, MP4, PDF_URL, AUDIO_URL])
@pytest.mark.parametrize("limit", [{"tokens": 90_000}, {"usd": 0.09}])
async def test_context_window_is_reserved_for_media_of_unknown_size(media, limit):
    with Provider([Turn("Done.", usage=lw.Usage(99_000, output=5))]) as provider:
        model = provider.create_model("gemini:tuned", price=(1, 1), context_window=100_000)
        with pytest.raises(lw.Halted, match="does not cover"):
            await lw.Agent(model, budget=lw.Budget(**limit)).run(["Go.", media])
        assert not provider.requests
        budget = lw.Budget(tokens=110_000, usd=0.11)
        assert (await lw.Agent(model, budget=budget).run(["Go.", media])).output == "Done."


@pytest.mark.parametrize("media", [WAV, PDF_URL])
async def test_provider_count_bounds_a_file_but_not_a_url(media):
    with Provider(["Seen.", "Done."]) as provider:
        agent = lw.Agent(provider.create_model("gemini"))
        await agent.run(["Go.", media], session="a")
        run = agent.replace(budget=lw.Budget(tokens=20_000)).run("Again.", session="a")
        if media.url:
            with pytest.raises(lw.Halted, match="does not cover"):
                await run
        else:
            assert (await run).output == "Done."


async def test_new_prompt_omits_a_file_that_exceeded_the_limit():
    with Provider([call("get_file"), "Hello."]) as provider:
        model, budget = provider.create_model("gemini"), lw.Budget(tokens=20_000)
        agent = lw.Agent(model, tools=[create_tool(WAV)], budget=budget)
        with pytest.raises(lw.Halted, match="does not cover"):
            await agent.run("Go.", session="a")
        assert (await agent.run("Say hello.", session="a")).output == "Hello."
    assert b"inlineData" not in provider.requests[-1].raw


async def test_text_file_is_reserved_by_its_size(protocol):
    with Provider(["Done."]) as provider:
        agent = lw.Agent(provider.create_model(protocol), budget=lw.Budget(tokens=20_000))
        with pytest.raises(lw.Halted, match="does not cover"):
            await agent.run(lw.Media(b"1," * 10_000, "large.csv"))
        assert (await agent.run([CSV, IMAGE_URL])).output == "Done."


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("openai-chat:gpt-audio", {}, "its own rate"),
        ("gemini:tuned", {"price": (1, 1)}, "no context_window"),
    ],
)
async def test_cost_limit_rejects_audio_whose_cost_has_no_bound(spec, options, message):
    with Provider(["Done."]) as provider:
        agent = lw.Agent(provider.create_model(spec, **options), budget=lw.Budget(usd=100))
        with pytest.raises(lw.ConfigError, match=message):
            await agent.run(["Go.", WAV])
        assert (await agent.run("Go.")).output == "Done."


@pytest.mark.parametrize(
    ("spec", "response", "expected"),
    [
        (
            "openai-chat:gpt-audio",
            build_chat_stream("Done.", usage={"prompt_tokens_details": {"audio_tokens": 15}}),
            5 * 2.5 + 15 * 32 + 5 * 10,
        ),
        (
            "gemini:gemini-2.5-flash-lite",
            build_gemini_stream(
                "Done.", usage={"promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 15}]}
            ),
            5 * 0.1 + 15 * 0.3 + 5 * 0.4,
        ),
    ],
)
async def test_audio_tokens_are_charged_at_their_own_rate(spec, response, expected):
    with Provider([response]) as provider:
        result = await lw.Agent(provider.create_model(spec)).run(["Go.", WAV])
    assert result.cost == pytest.approx(expected / 1e6)


async def test_media_survives_storage_and_export(tmp_path):
    with Provider([call("get_file"), "Seen.", "Done."]) as provider:
        tools, store = [create_tool([MP4, PDF_URL])], lw.open_store(tmp_path / "first.db")
        agent = lw.Agent(provider.create_model("gemini"), tools=tools, store=store)
        await agent.run(ALL_MEDIA, session="a")
        other_store = lw.open_store(tmp_path / "second.db")
        await other_store.import_(await store.export("a"))
        result = await agent.replace(store=other_store).run("Again.", session="a")
    assert (result.messages[0].media, result.messages[2].media) == (ALL_MEDIA, (MP4, PDF_URL))


async def test_session_with_media_is_traced_compacted_and_replayed():
    with Provider(["Seen.", call("get_file"), *["Done. " * 300] * 20]) as provider:
        tracing = lw.Tracing(content=True, tracer_provider=TracerProvider())
        tools, extensions = [create_tool([WAV, PDF_URL])], [tracing, lw.Compaction(at=2500)]
        agent = lw.Agent(provider.create_model("gemini"), tools=tools, extensions=extensions)
        for prompt in ([WAV, MP4, CSV, PDF_URL], "Fetch."):
            await agent.run(prompt, session="a")
        assert await lw.replay(agent, "a") is None
        for _ in range(6):
            await agent.run(["Again.", WAV], session="a")
    assert any(type(entry) is Compacted for entry in await agent.store.entries("a"))
    summary_requests = [request.raw for request in provider.requests if b"[attached" in request.raw]
    assert "Malmö".encode() in summary_requests[0]


@pytest.mark.parametrize(
    ("name", "error_class"),
    [("missing.png", FileNotFoundError), ("", IsADirectoryError), ("x" * 5000, OSError)],
    ids=["missing", "directory", "long"],
)
def test_unreadable_path_raises_a_config_error_that_is_also_the_os_error(
    tmp_path, name, error_class
):
    with pytest.raises(lw.ConfigError, match=tmp_path.name) as raised:
        lw.Media.read(tmp_path / name)
    error = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, error_class)
    assert error.filename == str(tmp_path / name)
