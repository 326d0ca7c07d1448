"""The loopwright implementation: default settings, except for a higher step limit."""

from tools import (
    MAX_STEPS,
    MCP_SERVER_COMMAND,
    MODELS,
    SERVER_TOKEN,
    SYSTEM_PROMPT,
    build_history,
    get_output_type,
    select_session,
)


def build_agent(workload, url, tools, store, **settings):
    import loopwright as lw

    protocol = workload.protocol
    options = {"base_url": f"{url}/v1" if protocol.startswith("openai") else url, "api_key": "x"}
    if workload.step_count > 500 or workload.result_kb > 1:
        options["context_window"] = 10**8  # No peer compacts its history, so loopwright must not.
    read_only = "writes" not in workload
    return lw.Agent(
        lw.model(f"{protocol}:{MODELS[protocol]}", **options),
        instructions=SYSTEM_PROMPT,
        tools=[
            tool if isinstance(tool, lw.Tool) else lw.tool(tool, read_only=read_only)
            for tool in tools
        ],
        budget=lw.Budget(steps=MAX_STEPS, usd=1000 if "usd_limit" in workload else None),
        store=store and (store if "://" in store else f"sqlite:///{store}"),
        output_type=get_output_type() if "typed" in workload else str,
        **settings,
    )


def build_loopwright(workload, url, tools, store, child_url=None):
    import loopwright as lw

    extensions = []
    if child_url:
        tools = [build_agent(workload, child_url, tools, None, name="lookup").as_tool(), *tools[1:]]
    if "mcp" in workload:
        command, *args = MCP_SERVER_COMMAND
        server = {"command": command, "args": args, "trusted": True, "prefix": ""}
        tools, extensions = tools[1:], [lw.MCP({"records": server})]
    agent = build_agent(workload, url, tools, store, extensions=extensions)
    if "server" in workload:
        from loopwright.server import app

        return app(agent, token=SERVER_TOKEN)
    if "sync" in workload:
        return lambda prompt: agent.run_sync(prompt).output

    history = build_history(workload)

    async def run_prompt(prompt):
        session = select_session(workload) if store else None
        if "partial" in workload:
            partial_count = 0
            async for event in agent.stream(prompt):
                partial_count += event.type == "partial_output"
            assert partial_count > 1
            return event.result.output
        if history:
            from loopwright.history import from_anthropic

            return (await agent.run(prompt, history=from_anthropic(history))).output
        if "stream" in workload:
            events = agent.stream(prompt, session=session)
            return "".join([event.text async for event in events if event.type == "text"])
        return (await agent.run(prompt, session=session)).output

    return run_prompt


def build_loopwright_chat(workload, *arguments):
    return build_loopwright(workload._replace(protocol="openai-chat"), *arguments)
