import asyncio
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import loopwright as lw
from loopwright.messages import Text
from loopwright.testing import ScriptedModel, call
from tests.support import provider as wire


@pytest.fixture
def build_agent():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def build_traced_agent(model, content=None, **settings):
        tracing = lw.Tracing(tracer_provider=provider, content=content)
        return lw.Agent(model, extensions=[tracing], **settings)

    build_traced_agent.get_spans = exporter.get_finished_spans
    return build_traced_agent


@lw.tool(read_only=True)
def find_record(secret: str) -> str:
    raise ValueError(f"{secret} is private")


def get_span_paths(spans):
    by_id = {span.context.span_id: span for span in spans}

    def get_path(span):
        return f"{get_path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

    return {get_path(span) for span in spans}


async def test_spans_nest_through_subagents(build_agent):
    child = build_agent(
        ScriptedModel(call("find_record", secret="x"), "no"), name="child", tools=[find_record]
    )
    await build_agent(ScriptedModel(call("child", task="t"), "ok"), tools=[child.as_tool()]).run(
        "go"
    )
    prefix = "invoke_agent agent > execute_tool child > invoke_agent child"
    assert {f"{prefix} > chat scripted", f"{prefix} > execute_tool find_record"} <= get_span_paths(
        build_agent.get_spans()
    )


async def test_chat_span_has_tokens_cost_first_chunk_retries_and_errors(build_agent):
    usage = lw.Usage(input=10, cache_read=90, output=5)
    streamed_turn = wire.Turn(
        "Hm", [("find_record", {"secret": "x"})], chunk_delay=0.05, usage=usage
    )
    with wire.Provider(
        [wire.ErrorResponse(529, retry_after=0.001), streamed_turn, "ok"]
    ) as provider:
        result = await build_agent(provider.create_model("anthropic"), tools=[find_record]).run(
            "go"
        )
    failed_span, retried_span, _ = [
        span.attributes for span in build_agent.get_spans() if span.name.startswith("chat")
    ]
    assert (failed_span["error.type"], retried_span["loopwright.retry"]) == ("529", 1)
    assert retried_span["gen_ai.provider.name"] == "anthropic"
    assert retried_span["gen_ai.usage.input_tokens"] == 100
    assert retried_span["gen_ai.usage.cache_read.input_tokens"] == 90
    assert retried_span["gen_ai.response.time_to_first_chunk"] > 0
    assert build_agent.get_spans()[-1].attributes["loopwright.cost_usd"] == pytest.approx(
        result.cost
    )
    assert "invoke_agent agent > execute_tool find_record" in get_span_paths(
        build_agent.get_spans()
    )


@pytest.mark.parametrize("content", [None, True])
async def test_content_is_omitted_by_default(build_agent, content):
    model = ScriptedModel(call("find_record", secret="hunter2"), lw.ModelError("hunter2 is bad"))
    with pytest.raises(lw.ModelError):
        await build_agent(model, content, tools=[find_record]).run("hunter2")
    assert any("hunter2" in span.to_json() for span in build_agent.get_spans()) == bool(content)


@pytest.mark.parametrize("error_type", [RuntimeError, lw.ToolError, lw.OutcomeUnknown])
async def test_secret_in_an_exception_is_masked_in_every_span(build_agent, error_type):
    def fetch_order():
        raise error_type("502 for https://billing.test/orders?api_key=hunter2")

    model = ScriptedModel(call("fetch_order"), error_type("Bearer hunter2hunter2"))
    with pytest.raises(error_type):
        await build_agent(model, True, tools=[fetch_order]).run("go")
    model = ScriptedModel(call("fetch_order"), "Done.")
    await build_agent(model, True, tools=[fetch_order]).run("go")
    text = "".join(span.to_json() for span in build_agent.get_spans())
    assert "hunter2" not in text and text.count("billing.test") == 3


async def test_each_span_ends_once_when_a_run_is_cancelled(build_agent, caplog):
    started_event = asyncio.Event()

    async def wait_forever():
        started_event.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(
        build_agent(ScriptedModel(call("wait_forever")), tools=[wait_forever]).run("go")
    )
    await started_event.wait()
    task.cancel()
    await asyncio.wait([task])
    assert [span.name.split()[0] for span in build_agent.get_spans()] == [
        "chat",
        "execute_tool",
        "invoke_agent",
    ]
    assert not caplog.records


def test_cli_exports_to_the_endpoint_in_the_standard_variables(tmp_path):
    received_bodies = {
        "/v1/traces": b"",
        "/v1/metrics": b"",
    }  # Joined batches parse as one message.

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received_bodies[self.path] += self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

    server = HTTPServer(("127.0.0.1", 0), Receiver)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server, wire.Provider([wire.call("get_current_time", city="Oslo"), "ok"]) as provider:
        variables = provider.get_environment() | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "OTEL_SERVICE_NAME": "desk",
            "LOOPWRIGHT_STORE": f"sqlite:///{tmp_path}/runs.db",
            "XDG_DATA_HOME": str(tmp_path),
        }
        command = [sys.executable, "-m", "loopwright", "run", "Time?"]
        subprocess.run(command, env=os.environ | variables, stdin=subprocess.DEVNULL, check=True)
        server.shutdown()
    traces = ExportTraceServiceRequest.FromString(received_bodies["/v1/traces"]).resource_spans
    [metrics] = ExportMetricsServiceRequest.FromString(
        received_bodies["/v1/metrics"]
    ).resource_metrics
    for batch in traces:
        assert "desk" in [attribute.value.string_value for attribute in batch.resource.attributes]
    operations = [span.name.split()[0] for batch in traces for span in batch.scope_spans[0].spans]
    assert sorted(operations) == ["chat", "chat", "execute_tool", "invoke_agent"]
    assert {"gen_ai.client.inference.usage.input_tokens", "loopwright.cost"} <= {
        metric.name for scope in metrics.scope_metrics for metric in scope.metrics
    }


async def test_chat_span_has_response_identifiers_and_reasoning_tokens(build_agent):
    class IdentifyingModel(lw.Model):
        name = "azure-chat:production"
        attempt_count = 0

        async def reply(self, request):
            self.attempt_count += 1
            if self.attempt_count == 1:
                raise lw.ModelError("Busy.", retryable=True, retry_after=0.001, request_id="req_1")
            usage = lw.Usage(input=1, output=9, reasoning=4)
            identifiers = {"request_id": "req_2", "response_id": "resp", "served_model": "gpt"}
            return lw.Reply((Text("ok"),), usage=usage, **identifiers)

    await build_agent(IdentifyingModel()).run("go")
    failed_span, chat_span, run_span = [span.attributes for span in build_agent.get_spans()]
    assert failed_span["loopwright.request_id"] == "req_1"
    expected = {
        "gen_ai.provider.name": "azure.ai.openai",
        "gen_ai.response.id": "resp",
        "gen_ai.response.model": "gpt",
        "gen_ai.usage.reasoning.output_tokens": 4,
        "loopwright.request_id": "req_2",
    }
    assert {key: chat_span[key] for key in expected} == expected
    assert run_span["gen_ai.usage.reasoning.output_tokens"] == 4


@pytest.mark.parametrize("protocol", ["anthropic", "bedrock-mantle:claude"])
async def test_chat_span_has_the_server_of_each_attempt(build_agent, protocol):
    with wire.Provider([wire.ErrorResponse(529, retry_after=0.001), "ok"]) as provider:
        await build_agent(provider.create_model(protocol, base_url=provider.url)).run("go")
    await build_agent(ScriptedModel("ok")).run("go")
    servers = [
        (span.attributes.get("server.address"), span.attributes.get("server.port"))
        for span in build_agent.get_spans()
        if span.name.startswith("chat")
    ]
    port = int(provider.url.rpartition(":")[2])
    assert servers == [("127.0.0.1", port), ("127.0.0.1", port), (None, None)]
