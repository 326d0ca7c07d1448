"""The same agent in each framework, with default settings, higher step limits and no telemetry.

Each builder returns a function from a prompt to the answer. It raises NotImplementedError for a
workload that this file does not implement in that framework.
"""

from tools import MAX_STEPS, MODELS, SYSTEM_PROMPT, build_history, get_output_type, select_session

MODEL = MODELS["anthropic"]


def check_supported(workload, *, stores=(), unsupported_features=(), protocols=("anthropic",)):
    if workload.store and workload.store not in stores:
        raise NotImplementedError
    if workload.protocol not in protocols or workload.features & set(unsupported_features):
        raise NotImplementedError


def build_pydantic_ai(workload, url, tools, store):
    check_supported(workload, unsupported_features=["history"])
    from pydantic_ai import Agent, PromptedOutput, UsageLimits
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    if "tracing" in workload:
        Agent.instrument_all()
    model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=url, api_key="x"))
    output_type = PromptedOutput(get_output_type()) if "typed" in workload else str
    agent = Agent(model, instructions=SYSTEM_PROMPT, tools=tools, output_type=output_type)
    limits = UsageLimits(request_limit=MAX_STEPS)
    if "sync" in workload:
        return lambda prompt: agent.run_sync(prompt, usage_limits=limits).output

    async def run_prompt(prompt):
        if "partial" in workload:
            async with agent.run_stream(prompt, usage_limits=limits) as result:
                return [output async for output in result.stream_output()][-1]
        if "stream" in workload:
            async with agent.run_stream(prompt, usage_limits=limits) as result:
                return "".join(
                    [text async for text in result.stream_text(delta=True, debounce_by=None)]
                )
        return (await agent.run(prompt, usage_limits=limits)).output

    return run_prompt


def build_openai_agents(workload, url, tools, store):
    check_supported(
        workload,
        stores=["sqlite", "postgres"],
        unsupported_features=["tracing", "partial"],
        protocols=["anthropic", "openai-chat"],
    )
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x")
    agent = agents.Agent(
        "benchmark",
        instructions=SYSTEM_PROMPT,
        model=agents.OpenAIChatCompletionsModel("gpt-4o", client),
        tools=[agents.function_tool(tool) for tool in tools],
        output_type=get_output_type() if "typed" in workload else None,
    )
    if "sync" in workload:
        return lambda prompt: (
            agents.Runner.run_sync(agent, prompt, max_turns=MAX_STEPS).final_output
        )

    def create_session():
        if workload.store == "postgres":
            from agents.extensions.memory import SQLAlchemySession

            database_url = store.replace("://", "+asyncpg://")
            return SQLAlchemySession.from_url(
                select_session(workload), url=database_url, create_tables=True
            )
        return store and agents.SQLiteSession(select_session(workload), store)

    history, chat_session = build_history(workload), "chat" in workload and create_session()

    async def run_prompt(prompt):
        options = {"max_turns": MAX_STEPS, "session": chat_session or create_session()}
        if history:
            prompt = [*history, {"role": "user", "content": prompt}]
        if "stream" in workload:
            result = agents.Runner.run_streamed(agent, prompt, **options)
            async for _ in result.stream_events():
                pass
            return result.final_output
        return (await agents.Runner.run(agent, prompt, **options)).final_output

    return run_prompt


def build_langgraph(workload, url, tools, store):
    check_supported(
        workload, stores=["sqlite", "postgres"], unsupported_features=["tracing", "typed"]
    )
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic

    model = ChatAnthropic(model=MODEL, base_url=url, api_key="x", max_tokens=1000)
    agent = create_agent(model, tools, system_prompt=SYSTEM_PROMPT)
    history = build_history(workload)

    def build_arguments(prompt):
        thread = {"thread_id": select_session(workload)}
        return {"messages": [*history, ("user", prompt)]}, {
            "recursion_limit": 3 * MAX_STEPS,
            "configurable": thread,
        }

    async def create_checkpointer():
        if workload.store == "sqlite":
            import aiosqlite
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            return AsyncSqliteSaver(aiosqlite.connect(store))
        import psycopg
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

        options = {"autocommit": True, "row_factory": psycopg.rows.dict_row}
        checkpointer = AsyncPostgresSaver(await psycopg.AsyncConnection.connect(store, **options))
        await checkpointer.setup()
        return checkpointer

    async def run_prompt(prompt):
        if store and not agent.checkpointer:
            agent.checkpointer = await create_checkpointer()
        if "stream" in workload:
            chunks = agent.astream(*build_arguments(prompt), stream_mode="messages")
            return "".join([chunk.text async for chunk, _ in chunks if chunk.type != "tool"])
        return (await agent.ainvoke(*build_arguments(prompt)))["messages"][-1].text

    return (
        (lambda prompt: agent.invoke(*build_arguments(prompt))["messages"][-1].text)
        if "sync" in workload
        else run_prompt
    )


def build_strands(workload, url, tools, store):
    check_supported(workload, unsupported_features=["typed", "history"])
    from strands import Agent, tool
    from strands.agent.conversation_manager import NullConversationManager
    from strands.models.anthropic import AnthropicModel

    model = AnthropicModel(
        client_args={"base_url": url, "api_key": "x"}, model_id=MODEL, max_tokens=1000
    )
    strands_tools = [tool(function) for function in tools]

    def create_agent():  # A Strands agent holds one conversation, and drops old turns by default.
        return Agent(
            model=model,
            tools=strands_tools,
            system_prompt=SYSTEM_PROMPT,
            callback_handler=None,
            conversation_manager=NullConversationManager(),
        )

    async def run_prompt(prompt):
        if "stream" in workload:
            events = create_agent().stream_async(prompt)
            return "".join([event["data"] async for event in events if "data" in event])
        return str(await create_agent().invoke_async(prompt))

    return (lambda prompt: str(create_agent()(prompt))) if "sync" in workload else run_prompt


def build_agno(workload, url, tools, store):
    check_supported(
        workload,
        stores=["sqlite", "postgres"],
        unsupported_features=["tracing", "partial", "history"],
    )
    from agno.agent import Agent
    from agno.models.anthropic import Claude

    db = None
    if workload.store == "sqlite":
        from agno.db.sqlite import SqliteDb

        db = SqliteDb(db_file=store)
    elif store:
        from agno.db.postgres import PostgresDb

        db = PostgresDb(db_url=store.replace("://", "+psycopg://"))
    agent = Agent(
        model=Claude(id=MODEL, api_key="x", max_tokens=1000, client_params={"base_url": url}),
        tools=tools,
        instructions=SYSTEM_PROMPT,
        db=db,
        telemetry=False,
        add_history_to_context="chat" in workload,
        num_history_runs=MAX_STEPS if "chat" in workload else None,
        output_schema=get_output_type() if "typed" in workload else None,
    )

    async def run_prompt(prompt):
        session = select_session(workload)
        if "stream" in workload:
            chunks = agent.arun(prompt, stream=True, session_id=session)
            return "".join(
                [chunk.content or "" async for chunk in chunks if chunk.event == "RunContent"]
            )
        return (await agent.arun(prompt, session_id=session)).content

    return (
        (lambda prompt: agent.run(prompt, session_id=select_session(workload)).content)
        if "sync" in workload
        else run_prompt
    )
