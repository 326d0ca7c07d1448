"""A hand-written agent loop on each provider's official SDK, and Anthropic's tool runner."""

import asyncio
import json

from tools import MAX_STEPS, MODELS, SYSTEM_PROMPT, build_history, get_output_type

INPUT_SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}


def build_bare_sdk(workload, url, tools, store):
    if store or "tracing" in workload:
        raise NotImplementedError
    specs = [{"name": tool.__name__, "description": tool.__doc__} for tool in tools]
    builders = {
        "anthropic": build_messages_loop,
        "openai-chat": build_chat_loop,
        "openai": build_responses_loop,
        "gemini": build_gemini_loop,
    }
    return builders[workload.protocol](workload, url, tools[0], specs)


def build_messages_loop(workload, url, lookup_tool, specs):
    import anthropic

    client_class = anthropic.Anthropic if "sync" in workload else anthropic.AsyncAnthropic
    client = client_class(base_url=url, api_key="x")
    tools = [{**spec, "input_schema": INPUT_SCHEMA} for spec in specs]
    options = {
        "model": MODELS["anthropic"],
        "max_tokens": 1000,
        "system": SYSTEM_PROMPT,
        "tools": tools,
    }

    def build_tool_messages(reply, results):
        content = [
            {"type": "tool_result", "tool_use_id": block.id, "content": json.dumps(result)}
            for block, result in zip(reply.content, results, strict=True)
        ]
        return {"role": "assistant", "content": reply.content}, {"role": "user", "content": content}

    def run_prompt_sync(prompt):
        history = [{"role": "user", "content": prompt}]
        while (
            reply := client.messages.create(messages=history, **options)
        ).stop_reason == "tool_use":
            history += build_tool_messages(
                reply, [lookup_tool(**block.input) for block in reply.content]
            )
        return reply.content[0].text

    earlier_messages = build_history(workload)

    async def read_partial_values(deltas):
        from pydantic_core import from_json

        text = ""
        async for delta in deltas:
            text += delta
            from_json(text, allow_partial="trailing-strings")

    async def run_prompt(prompt):
        history = [*earlier_messages, {"role": "user", "content": prompt}]
        while True:
            if "stream" in workload:
                async with client.messages.stream(messages=history, **options) as events:
                    if "partial" in workload:
                        await read_partial_values(events.text_stream)
                    async for _ in events.text_stream:
                        pass
                    reply = await events.get_final_message()
            else:
                reply = await client.messages.create(messages=history, **options)
            if reply.stop_reason != "tool_use":
                text = reply.content[0].text
                return get_output_type().model_validate_json(text) if "typed" in workload else text
            history += build_tool_messages(
                reply,
                await asyncio.gather(*(lookup_tool(**block.input) for block in reply.content)),
            )

    return run_prompt_sync if "sync" in workload else run_prompt


def build_chat_loop(workload, url, lookup_tool, specs):
    import openai

    create_response = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x").chat.completions.create
    tools = [
        {"type": "function", "function": {**spec, "parameters": INPUT_SCHEMA}} for spec in specs
    ]

    async def run_prompt(prompt):
        history = [
            {"role": "system", "content": SYSTEM_PROMPT},
            {"role": "user", "content": prompt},
        ]
        while True:
            response = await create_response(model="gpt-4o", messages=history, tools=tools)
            message = response.choices[0].message
            if not message.tool_calls:
                return message.content
            history.append(message)
            for call in message.tool_calls:
                result = await lookup_tool(**json.loads(call.function.arguments))
                history.append({"role": "tool", "tool_call_id": call.id, "content": result})

    return run_prompt


def build_responses_loop(workload, url, lookup_tool, specs):
    import openai

    create_response = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x").responses.create
    tools = [{"type": "function", **spec, "parameters": INPUT_SCHEMA} for spec in specs]

    async def run_prompt(prompt):
        history = [{"role": "user", "content": prompt}]
        while True:
            reply = await create_response(
                model="gpt-4o", instructions=SYSTEM_PROMPT, input=history, tools=tools
            )
            if reply.output[0].type != "function_call":
                return reply.output_text
            history += reply.output
            for call in reply.output:
                result = await lookup_tool(**json.loads(call.arguments))
                history.append(
                    {"type": "function_call_output", "call_id": call.call_id, "output": result}
                )

    return run_prompt


def build_gemini_loop(workload, url, lookup_tool, specs):
    from google import genai
    from google.genai import types

    client = genai.Client(api_key="x", http_options={"base_url": url})
    declarations = [{**spec, "parameters_json_schema": INPUT_SCHEMA} for spec in specs]
    config = types.GenerateContentConfig(
        system_instruction=SYSTEM_PROMPT, tools=[{"function_declarations": declarations}]
    )

    async def run_prompt(prompt):
        history = [types.UserContent(prompt)]
        while True:
            reply = await client.aio.models.generate_content(
                model=MODELS["gemini"], contents=history, config=config
            )
            if not reply.function_calls:
                return reply.text
            parts = [
                types.Part.from_function_response(
                    name=call.name, response={"output": await lookup_tool(**call.args)}
                )
                for call in reply.function_calls
            ]
            history += [reply.candidates[0].content, types.UserContent(parts)]

    return run_prompt


def build_tool_runner(workload, url, tools, store):
    """Use Anthropic's tool runner, with eager tools on and server-side threads off."""
    if (
        store
        or workload.protocol != "anthropic"
        or workload.features & {"tracing", "sync", "typed"}
    ):
        raise NotImplementedError
    import anthropic

    client = anthropic.AsyncAnthropic(base_url=url, api_key="x")
    sdk_tools, stream = [anthropic.beta_async_tool(tool) for tool in tools], "stream" in workload
    history = build_history(workload)

    async def run_prompt(prompt):
        runner = client.beta.messages.tool_runner(
            model=MODELS["anthropic"],
            max_tokens=1000,
            system=SYSTEM_PROMPT,
            tools=sdk_tools,
            stream=stream,
            run_tools_eagerly=stream,
            thread=False,
            max_iterations=MAX_STEPS,
            messages=[*history, {"role": "user", "content": prompt}],
        )
        async for response in runner:
            if stream:
                async for _ in response:
                    pass
        return (await runner.until_done()).content[0].text

    return run_prompt
