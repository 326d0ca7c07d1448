"""The lookup of a model's family, and the parameters that it selects."""

import pytest

from loopwright.models.families import find_family


@pytest.mark.parametrize(
    ("model_id", "effort", "expected"),
    [
        ("claude-sonnet-5-6", "none", "low"),
        ("claude-opus-4-6", "xhigh", "high"),
        ("claude-3-5-haiku-20241022", "high", None),
        ("gpt-6.2-sol", "minimal", "low"),
        ("gpt-6-luna", "none", "none"),
        ("gpt-6-luna", "minimal", "low"),
        ("gpt-5-2025-08-07", "none", "minimal"),
        ("gpt-5.1", "max", "high"),
        ("ft:gpt-4.1-mini:acme::1", "high", None),
        ("openai/gpt-oss-120b", "none", "low"),
        ("o4-mini", "max", "high"),
        ("models/gemini-2.5-flash", "none", "minimal"),
        ("gemini-4-hydrogen", "max", "xhigh"),
        ("gemini-helium", "minimal", "minimal"),
        ("gemini-2.5-flash-image", "low", None),
        ("gemini-3.1-flash-image-preview", "medium", "high"),
        ("gemini-3.1-flash-lite-image", "low", "minimal"),
        ("gemini-nano-banana-3", "low", "minimal"),
        ("gemma-4-31b-it", "low", "minimal"),
        ("mistral-medium-latest", "low", "high"),
        ("magistral-small-latest", "none", "none"),
        ("mistral-small-2506", "high", None),
        ("mistral-large-latest", "none", "low"),
        ("zai-glm-5-3", "none", "low"),
        ("zai-glm-5", "none", "low"),
        ("zai-glm-5", "max", "max"),
        ("zai.glm-5-2", "none", "none"),
        ("deepseek-v4-1-flash-1017", "medium", "low"),
        ("grok-4.7", "max", "high"),
        ("unknown", "minimal", "minimal"),
        ("gpt-6.2-sol", None, None),
    ],
)
def test_nearest_accepted_effort_is_selected(model_id, effort, expected):
    assert find_family(model_id).select_effort(effort) == expected


@pytest.mark.parametrize(
    "model_id",
    [
        "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "claude-sonnet-4-5@20250929",
        "anthropic/claude-sonnet-4.5",
        "Claude-4.5-Sonnet",
    ],
)
def test_each_platform_spelling_has_the_same_family(model_id):
    assert find_family(model_id) is find_family("claude-sonnet-4-5")


@pytest.mark.parametrize(
    ("model_id", "effort", "is_accepted"),
    [
        ("gpt-4o", "high", True),
        ("gpt-5.4", None, True),
        ("gpt-5.4", "low", False),
        ("gpt-6-luna", None, False),
        ("gpt-6-luna", "none", True),
        ("gpt-6.2-sol", "none", False),
    ],
)
def test_sampling_depends_on_whether_the_model_reasons(model_id, effort, is_accepted):
    expected = {"temperature": 0, "top_p": 0.5} if is_accepted else {}
    assert find_family(model_id).select_sampling(effort, 0, 0.5) == expected
