"""Classes and their names from tables, as spreadsheets and scripts save them."""

import json

import pytest

from ganforge.base.errors import UserError
from ganforge.config.data import DataSettings
from ganforge.data.sources import open_source


def labels(user, **tables):
    settings = {
        key: str(user.put(f"../{key}.csv", text.encode("utf-8", "surrogateescape")))
        for key, text in tables.items()
    }
    return open_source(user.root, DataSettings(**settings), (), print).labels


@pytest.mark.parametrize(
    "text",
    [
        "file_name,label\n001.png,猫\n002.png,0\n000.png,猫\n",
        "001.png,猫\n002.png,0\n000.png,猫",
        '\ufeffsep=;\r\nPhotos\r\n\r\n"Class" ; Image ID ;W\r\n猫 ;1;3,5\r\n0;2;4\r\n;;\r\n猫;0;4\r\n',
        "photo\tkind\nC:\\set\\001.PNG\t猫\n./002.png\t0\ngone.png\tx\n000.png\t猫\n000.png\t猫\n",
        ",id,breed\n0,2,0\n1,1,猫\n2,0,猫\n",
        "filename, 猫, 0\n000.png, 1, 0\n001.png, 1, 0\n002.png, 0, 1\n",
    ],
)
def test_every_spelling_of_a_table_gives_the_same_labels(text, user):
    user.numbered(4)
    assert labels(user, labels_file=text) == ["猫", "猫", "0", ""]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("000.png,a\n000.png,b\n", "Line 2 .* gives '000.png' 'b'; it already has 'a'"),
        ("file,x,y\n000.png,a,b\n", "head the right one 'label'"),
        ("file_name,text\n000.png,a cat\n001.png,a dog\n", "needs a label"),
        ("photo;Caption\n000.png;a cat\n", "needs a label"),
        ("file,label\nother.png,a\n", "No column"),
        ("file,label,x\n000.png,,1\n", "'label' .* is empty"),
        ("file,label\n000.png,caf\udce9\n", "Line 2 .* not UTF-8"),
        ("file,label\n000.png,a,b\n", "Line 2 .* stray"),
        ("PK\x03\x04", "workbook"),
    ],
)
def test_a_table_that_is_not_clear_is_refused_with_its_line(text, why, user):
    user.numbered(2)
    with pytest.raises(UserError, match=why):
        labels(user, labels_file=text)


def test_a_name_that_two_files_have_goes_to_the_training_one_or_is_refused(user):
    for name in ("train/a/0.png", "test/0.png"):
        user.put(name)
    assert labels(user, labels_file="0.png,x") == ["x"]
    user.put("train/b/0.png")
    assert labels(user, labels_file="b/0.png,x") == ["", "x"]
    with pytest.raises(UserError, match="Give its whole path"):
        labels(user, labels_file="0.png,x")


def test_a_folders_own_table_gives_classes_unless_it_holds_captions(user):
    for split in ("train", "test"):
        user.numbered(2, split + "/shard/{}.png")
    user.put("train/metadata.csv", b"file_name,text\nshard/0.png,a cat\n")
    assert labels(user) == ["shard", "shard"]
    user.put("train/metadata.csv", b"file_name,blurry,checked\nshard/0.png,1,0\n")
    assert labels(user) == ["shard", "shard"]
    user.put("train/metadata.csv", b"file_name,label\nshard/0.png,a\nshard/1.png,b\n")
    user.put("test/metadata.jsonl", json.dumps({"file_name": "shard/1.png", "label": 7}).encode())
    assert labels(user) == ["a", "b"] and user.inspect(split="test").classes == {"7": 1}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("labels.csv", "id,Split,kind\n000,train,x\n001,Test,y\n002,valid,y\n", "x"),
        ("metadata.csv", "file_name,label,split\n000.png,x,train\n001.png,y,test\n002.png,y,val\n", "x"),
        ("metadata.csv", "file_name,split\na/001.png,test\na/002.png,val\n", "a"),
        (
            "metadata.jsonl",
            '{"file_name":"001.png","split":"test"}\n{"file_name":"002.png","split":"val"}',
            "a",
        ),
    ],
)
def test_a_column_of_splits_holds_images_out(name, text, expected, user):
    user.numbered(3, "a/{:03}.png")
    table = user.put(name, text.encode())
    settings = {"labels_file": str(table)} if name == "labels.csv" else {}
    report = user.inspect(**settings)
    assert (report.source.names, report.classes) == (["a/000.png"], {expected: 1})
    assert "Ignored" not in "".join(report.lines())
    assert user.inspect(split="test", **settings).source.names == ["a/001.png"]


@pytest.mark.parametrize("text", ["0,五\n1,九\n", "character;code;value\r\n九;1;9\r\n五;0;5\r\n十;3;10\r\n"])
def test_classes_take_their_names_from_a_table(text, user):
    user.numbered(3, "{:02}/a.png")
    assert labels(user, class_names=text) == ["五", "九", "02"]
    report = user.inspect(class_names=str(user.folder / "class_names.csv"), classes=("九",))
    assert report.classes == {"九": 1} and "does not name: 02" in "".join(report.lines())
