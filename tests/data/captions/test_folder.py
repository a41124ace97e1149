import csv
import io
import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfm.data.captions.folder import scan
from dfm.data.captions.tables import MAX_TABLE_BYTES
from dfm.data.media.clips import Span
from dfm.errors import UserError

NAMES = ("a.mp4", "take.1.MOV", "sub dir/vidéo 猫.png")


def fill(folder, files, media=("a.mp4", "b.mp4")):
    for name, content in (dict.fromkeys(media, "") | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def captions(folder):
    return {file.source: list(file.captions[Span()]) for file in scan(folder)[0]}


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def spreadsheet(pairs):
    rows = [["My clips", "", ""], [], [" File Name", "CAPTION ", ""]]
    rows += [[".\\" + name.replace("/", "\\"), text, ""] for name, text in pairs]
    return {"Metadata.CSV": "\ufeff" + table([*rows, ["", "", ""]], delimiter=";")}


def beside(name, suffix):
    return str(Path(name).with_suffix(suffix))


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


LAYOUTS = {
    "txt": lambda pairs: {beside(name, ".txt"): f"{text}\n" for name, text in pairs},
    "notepad": lambda pairs: {beside(name, ".TXT"): f"\ufeff{text}\r\n" for name, text in pairs},
    "full name": lambda pairs: {f"{name}.txt": text for name, text in pairs},
    "json": lambda pairs: {beside(name, ".json"): dumps({"caption": text}) for name, text in pairs},
    "csv": lambda pairs: {"metadata.csv": table([("video", "prompt"), *pairs])},
    "tabs": lambda pairs: {"metadata.csv": table([("image", "text"), *pairs], delimiter="\t")},
    "spreadsheet": spreadsheet,
    "absolute": lambda pairs: {"metadata.json": dumps([{"image_path": f"D:\\set\\{n}", "text": t} for n, t in pairs])},
    "jsonl": lambda pairs: {"metadata.jsonl": "\n\n".join(dumps({"video_path": n, "caption": t}) for n, t in pairs)},
    "lists": lambda pairs: {"videos.txt": "\r\n".join(NAMES), "prompt.txt": "".join(f"{t}\n" for _, t in pairs)},
    "meta": lambda pairs: {"meta.json": dumps([{"file_name": n, "vila_caption": t} for n, t in pairs])},
    "mapping": lambda pairs: {"captions.json": dumps({name: [text] for name, text in pairs})},
}
TRICKY = st.sampled_from(["null", "007", "1e3", "NaN", "a\u2028b", '"quoted", then; more', "${HOME}", "=1+1"])
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff")).map(str.strip).filter(bool) | TRICKY


@pytest.mark.parametrize("layout", LAYOUTS)
@given(st.lists(TEXT, min_size=3, max_size=3))
def test_every_layout_gives_back_the_text_unaltered(layout, texts):
    pairs = list(zip(NAMES, texts, strict=True))
    with tempfile.TemporaryDirectory() as name:
        folder = fill(Path(name), LAYOUTS[layout](pairs), NAMES)
        assert captions(folder) == {name: [text] for name, text in pairs}
        assert scan(folder)[1] == []


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.txt": "one\r\ntwo"}, {"a.mp4": ["one\ntwo"]}),
        ({"a.json": '{"caption": 1.50}'}, {"a.mp4": ["1.50"]}),
        ({"metadata.csv": 'video,text\na.mp4,"one\r\ntwo"\na.mp4,three'}, {"a.mp4": ["one\ntwo", "three"]}),
        ({"captions.json": '{"a.mp4": ["x", "y"], "B.MP4": "z"}'}, {"a.mp4": ["x", "y"], "b.mp4": ["z"]}),
        ({"videos.txt": "a.mp4\ngone.mp4\nb.mp4", "prompts.txt": "\nx\ny"}, {"b.mp4": ["y"]}),
        ({"a.txt": "same", "metadata.csv": "video,text\na.mp4,same\nb.mp4,"}, {"a.mp4": ["same"]}),
        ({"a.txt": "x", "a.json": '{"duration": 3}', "b.txt": " \n"}, {"a.mp4": ["x"]}),
        ({"videos/c.mp4": "", "videos2caption.json": '[{"path": "c.mp4", "cap": ["x"]}]'}, {"videos/c.mp4": ["x"]}),
        ({"sub/a.mp4": "", "sub/metadata.csv": "video,text\na.mp4,x"}, {"sub/a.mp4": ["x"]}),
        ({"e\u0301.mp4": "", "metadata.csv": "video,text\n\u00e9.mp4,x"}, {"e\u0301.mp4": ["x"]}),
        ({"A.mp4": "", "a.txt": "x"}, {"a.mp4": ["x"]}),
        ({"videos.mp4": "", "videos.txt": "x"}, {"videos.mp4": ["x"]}),
    ],
)
def test_particulars(tmp_path, files, expected):
    assert captions(fill(tmp_path, files)) == expected


def test_end_frame_is_inclusive(tmp_path):
    rows = [
        {"file_name": "a.mp4", "caption": text, "start_frame": n, "end_frame": n + 8} for n, text in enumerate("xy")
    ]
    (file,), _ = scan(fill(tmp_path, {"meta.json": dumps(rows)}))
    assert file.captions == {Span(0, 9): ("x",), Span(1, 10): ("y",)}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "x", "metadata.csv": "video,text\na.mp4,y"}, r"a\.txt and .*metadata\.csv disagree"),
        ({"videos.txt": "a.mp4\nb.mp4", "prompts.txt": "x"}, r"videos\.txt has 2 lines but .*prompts\.txt has 1"),
        ({"videos.txt": "\nb.mp4", "prompts.txt": "x\ny"}, "line 1 is blank"),
        ({"a.txt": "café".encode("cp1252")}, r"a\.txt is not UTF-8"),
        ({"a.txt": "cafe".encode("utf-16-le")}, r"a\.txt is not UTF-8"),
        ({"metadata.csv": "a.mp4,x"}, "no header row"),
        ({"metadata.csv": "video,text,\na.mp4,a cat, asleep"}, "line 2 has more cells"),
        ({"metadata.csv": 'video,text\na.mp4,"x\nb.mp4,y'}, "not valid CSV"),
        ({"metadata.csv": "video,text,prompt\na.mp4,x,y"}, "different captions in prompt and text"),
        ({"metadata.csv": "video,text,Text\na.mp4,x,y"}, "two different values"),
        ({"metadata.csv": "video,text\n/one/a.mp4,x\n/two/b.mp4,y"}, "different folders"),
        ({"metadata.jsonl": '{"video": "a.mp4"}\n{'}, "line 2 is not valid JSON"),
        ({"metadata.json": "[" * 100_000}, "not valid JSON"),
        ({"metadata.json": '[{"caption": "x"}]'}, "entry 1 names no file"),
        ({"captions.json": '{"a.mp4": "x", "a.mp4": "y"}'}, "twice"),
        ({"a.json": '{"caption": true}'}, "not text"),
        ({"meta.json": '[{"file_name": "a.mp4", "caption": "x", "start_frame": -1}]'}, "start_frame"),
    ],
)
def test_what_is_ambiguous_gets_a_message(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        scan(fill(tmp_path, files))


def test_a_table_above_the_limit_is_not_read(tmp_path):
    os.truncate(fill(tmp_path, {"metadata.csv": ""}) / "metadata.csv", MAX_TABLE_BYTES + 1)
    with pytest.raises(UserError, match="limit of 1024 MiB"):
        scan(tmp_path)


def test_every_visible_file_is_accounted_for(tmp_path):
    files = {"metadata.csv": "video,text\na.mp4,x\ngone.mp4,y", "lost.txt": "z", "notes.pdf": ""}
    fill(tmp_path, files | {"._a.mp4": "", ".cache/c.mp4": "", "Thumbs.db": ""})
    (tmp_path / "broken.mp4").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / os.fsdecode(b"caf\xe9.mp4")).touch()
    kept, skipped = scan(tmp_path)
    assert [file.source for file in kept] == ["a.mp4"]
    assert {item.source for item in skipped} == {
        "b.mp4",
        "gone.mp4",
        "lost.txt",
        "notes.pdf",
        "broken.mp4",
        r"caf\xe9.mp4",
    }
