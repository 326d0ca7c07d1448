import pytest

import loopwright as lw
from loopwright.evals import read_cases


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,prompt,expected\n007,"a, é",1\n'),
        (
            "a.CSV",
            "\ufeffsep=;\r\nMy cases;;\r\n;;\r\nID; Prompt ;EXPECTED;\r\n007;a, é;1;\r\n;;\r\n",
        ),
        ("a.csv", 'Prompt,,\nid,prompt,expected\n007,"a, é",1'),
        ("a.tsv", "Expected\tprompt\tid\n1\ta, é\t007\n"),
        ("a.jsonl", '\n{"Prompt": "a, é", "expected": "1", "id": "007"}\r\n\n'),
        ("a.json", '[\n {"prompt": "a, é", "expected": "1", "id": "007"}\n]'),
        ("a.txt", '{"Cases": [{"prompt": "a, é", "expected": "1", "id": "007"}]}'),
    ],
)
def test_each_format_gives_the_same_case(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    (case,) = read_cases(tmp_path / name)
    assert (case.id, case.prompt, case.expected, case.metadata) == ("007", "a, é", "1", {})


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"question,answer\na,b", "column named 'prompt'"),
        ("a.csv", b"prompt,expected\na,b\nc, d,e", "line 3: The row has 3 cells"),
        ("a.csv", b'prompt,expected\n"a,b\nc,d', "line 2: Invalid CSV"),
        ("a.csv", b"prompt,expected\n,b", "line 2: The field 'prompt' is missing"),
        ("a.csv", b"prompt,Prompt\na,b", "occurs twice"),
        ("a.csv", b"prompt\ncaf\xe9", "not UTF-8"),
        ("a.csv", b"prompt\n", "no cases"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": 1}', "line 2: prompt must be a string"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt"}', "line 2, column 10"),
        ("a.json", b'[{"prompt": "a"}, 3]', "case 2: Expected"),
    ],
)
def test_invalid_file_is_rejected_with_its_location(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(lw.ConfigError, match=message):
        read_cases(tmp_path / name)


@pytest.mark.parametrize("header", ["Expected Output", "expected_answer", "ExpectedResult"])
def test_alias_of_expected_is_scored(header, tmp_path):
    (path := tmp_path / "cases.csv").write_text(f"Prompt;{header}\nItaly?;Rome\nHello;\n")
    assert [case.expected for case in read_cases(path)] == ["Rome", None]
