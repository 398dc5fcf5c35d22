import csv
import hashlib
import io
import tarfile

import numpy
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_cohere.evals.mmlu import download
from sglang_cohere.evals.mmlu.files import DataError, Question, read_questions

QUESTIONS = [
    Question('Is it "café", or not; or both?', ("None", "NA", "0.50", "TRUE"), "A"),
    Question("Two lines:\nthis, and that", ("1,5", "0", " padded ", "a;b;c"), "D"),
]
HEADER = ["Question", "A", "B", "C", "D", "Answer"]


def saved(questions, delimiter=",", above=(), blank=None, spare=0, newline="\n"):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows(above)
    for question in questions:
        writer.writerow([question.text, *question.options, question.answer, *[""] * spare])
        if blank is not None:
            writer.writerow(blank)
    return text.getvalue().replace("\n", newline)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("mmlu") / "subject_test.csv"

    def read(data):
        path.write_bytes(data)
        return read_questions(path)

    return read


CELLS = st.text(' ,;\t"\nAé1', max_size=6).filter(str.strip)


@given(
    more=st.lists(
        st.builds(Question, CELLS, st.tuples(*[CELLS] * 4), st.sampled_from("ABCD")), max_size=3
    ),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    delimiter=st.sampled_from(",;\t"),
    above=st.sampled_from([[], [HEADER], [["My export"], [], HEADER], [range(6)]]),
    blank=st.sampled_from([None, [], [""] * 6]),
    spare=st.integers(0, 2),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_file_reads_the_same_however_it_was_saved(read, more, encoding, **form):
    assert read(saved(QUESTIONS + more, **form).encode(encoding)) == QUESTIONS + more


SPREAD = pandas.DataFrame([[q.text, *q.options, q.answer] for q in QUESTIONS], columns=HEADER)
LISTED = pandas.DataFrame(
    {
        "question": q.text,
        "subject": "s",
        "choices": list(q.options),
        "answer": "ABCD".index(q.answer),
    }
    for q in QUESTIONS
)
TABLES = {
    "index": SPREAD.to_csv(),
    "index and no header": SPREAD.to_csv(header=False),
    "numbered columns": SPREAD.set_axis(range(6), axis=1).to_csv(),
    "extra column": SPREAD.assign(subject="A").to_csv(index=False),
    "other order": SPREAD[HEADER[::-1]].to_csv(sep=";"),
    "listed choices": LISTED.to_csv(),
    "choices as arrays": LISTED.assign(choices=LISTED.choices.map(numpy.array)).to_csv(index=False),
}


@pytest.mark.parametrize("layout", TABLES)
def test_table_that_pandas_saved_gives_the_same_questions(read, layout):
    assert read(TABLES[layout].encode()) == QUESTIONS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q,1,2,3,4,A\nq,1,2,3,B\n", "line 2.*5 cells"),
        ("q,1,2,3,4,E\nq,1,2,3,4,A\n", "line 1.*'E'"),
        ("q,1,2,3,4,\nq,1,2,3,4,A\n", "line 1.*5 cells"),
        ('q,1,2,3,4,A\n"cut off', "line 2"),
        ("\n\n", "no questions"),
        (",1,2,3,4,A\n,1,2,3,4,B\n", "line 1: the question is empty"),
        ("q,1,2,3,4,A\n\n \u00a0\u200b;1;2;3;4;B\n".replace(",", ";"), "line 3: the question is"),
        ("0,,1,2,3,4,A\n", "line 1: the question is empty"),
        ("q,1,2,3,4,A\nq,,,,,A\n", "line 2: option A is empty"),
        ("q,1,2, ,4,A\n", "line 1: option C is empty.*keep_default_na"),
        ("question,choices,answer\n,['1' '2' '3' '4'],0\n", "line 2: the question is empty"),
        ("question,choices,answer\nq,['1' '' '3' '4'],0\n", "line 2: option B is empty"),
    ],
)
def test_damaged_row_is_named_and_never_skipped(read, text, message):
    with pytest.raises(DataError, match=f"subject_test.csv.*{message}"):
        read(text.encode())


@given(st.binary(max_size=40))
def test_other_bytes_give_a_data_error(read, data):
    with pytest.raises(DataError):
        read(data)


@pytest.fixture
def archive(tmp_path):
    path = tmp_path / "data.tar"
    with tarfile.open(path, "w") as tar:
        for name in ("data/dev/a_dev.csv", "data/test/a_test.csv", "data/val/a.csv", "../out.csv"):
            member = tarfile.TarInfo(name)
            member.size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    return path


def test_only_dev_and_test_are_unpacked(archive, tmp_path):
    download.unpack(archive, tmp_path / "mmlu", hashlib.sha256(archive.read_bytes()).hexdigest())
    assert sorted(file.name for file in tmp_path.rglob("*.csv")) == ["a_dev.csv", "a_test.csv"]
    assert (
        download.ensure_data(tmp_path / "mmlu") / "dev/a_dev.csv"
    ).read_text() == "data/dev/a_dev.csv"


def test_download_with_another_hash_is_not_used(archive, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "hf_hub_download", lambda *_, **__: archive)
    with pytest.raises(DataError, match="SHA-256"):
        download.ensure_data(tmp_path / "mmlu")
    assert not (tmp_path / "mmlu").exists()


def test_failed_download_says_how_to_supply_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(DataError, match=r"data\.tar from .*cais/mmlu.*--data_dir"):
        download.ensure_data(tmp_path / "mmlu")


PLAIN = Question("Which?", ("1", "2", "3", "4"), "A")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("¿Qué año?", "cp1252"),
        ("Is ½ £ more?", "cp1252"),
        ("Où est le château ?", "mac_roman"),
        ("Сколько будет два плюс два?", "cp1251"),
        ("日本の首都", "shift_jis"),
    ],
)
def test_file_in_a_code_page_is_refused_with_its_line(read, text, encoding, newline):
    questions = [PLAIN, Question(text, PLAIN.options, "B"), PLAIN]
    assert read(saved(questions, newline=newline).encode()) == questions
    with pytest.raises(DataError, match=r"subject_test\.csv .* line 2 .*Save it as UTF-8"):
        read(saved(questions, newline=newline).encode(encoding))


@pytest.mark.parametrize(
    ("encoding", "stray"), [("utf-8", b"\xe9"), ("utf-8-sig", b"\xe9"), ("utf-16", b"\xdc\xdc")]
)
def test_stray_byte_in_a_unicode_file_is_refused_with_its_line(read, encoding, stray):
    with pytest.raises(DataError, match=f"line 4 has the byte 0x{stray[0]:X}"):
        read(saved(QUESTIONS).encode(encoding) + stray)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_real_questions_read_the_same_in_each_form_of_unicode(read, mmlu_folder, encoding):
    files = sorted(mmlu_folder.glob("*/*.csv"))
    assert len(files) == 114
    for file in files:
        data = file.read_bytes().decode("utf-8-sig").encode(encoding)
        assert read(data) == read_questions(file), file.name


def test_file_that_is_not_text_is_named_with_the_advice(read):
    with pytest.raises(DataError, match=r"subject_test\.csv .*Save it as UTF-8"):
        read(b"PK\x03\x04\x14\x00\x06\x00" + bytes(range(256)))
