"""A version-1 store of 8 image pairs, in which a script voted for red on 6 and skipped one.

Commit 08e92d3 wrote the store and `exported.jsonl`.
"""

import tarfile
from pathlib import Path

import pytest

import preferent
from preferent.annotation.config import AnnotateConfig
from preferent.data.label_store import database
from preferent.data.label_store.annotator_session import AnnotatorSession
from preferent.data.label_store.media_identity import make_media_name
from preferent.data.label_store.store import LabelStore
from preferent.workflows.annotate import prepare_store
from tests import tiny


@pytest.fixture
def store_path(tmp_path):
    with tarfile.open(Path(__file__).with_name("version-1-images.tar.xz")) as archive:
        archive.extractall(tmp_path)
    return tmp_path / "balls.labels"


def assert_exports_version_1_rows(store_path):
    result = preferent.labels.export(store_path, out=store_path.with_name("new.jsonl"))
    assert tiny.read_rows(result.out) == tiny.read_rows(store_path.with_name("exported.jsonl"))


def describe_schema(store):
    columns = "SELECT m.name, c.name, c.type FROM sqlite_master m LEFT JOIN pragma_table_info(m.name) c"
    definitions = "SELECT sql FROM sqlite_master WHERE type != 'table'"
    return set(store.database.fetch_all(columns) + store.database.fetch_all(definitions))


def test_reading_leaves_file_unchanged(store_path):
    content = store_path.read_bytes()
    assert_exports_version_1_rows(store_path)
    assert "6 of 8 questions done at overlap 1; 6 labeled, 1 skip." in str(
        preferent.labels.status(store_path)
    )
    assert store_path.read_bytes() == content


def test_annotate_migrates_store_and_keeps_every_question_and_response(store_path, tmp_path):
    with prepare_store(AnnotateConfig(data=tmp_path / "balls.jsonl")) as store:
        assert store.get_progress() == (8, 6, 6, 1, 1, 0)
        assert store.get_settings()[:4] == ("Choose the red one.", 1, 6, 8)
        assert AnnotatorSession(store, "scripted").find_skipped_question(0) == 7
        for path, digest in store.get_question(8).media_digests.items():
            assert store.find_media_file(make_media_name(store.salt, path, digest)) == tmp_path / path
        with LabelStore(tmp_path / "new.labels") as new_store:
            assert describe_schema(store) == describe_schema(new_store)
    assert_exports_version_1_rows(store_path)


def test_store_without_its_media_files_keeps_its_labels(store_path, tmp_path):
    (tmp_path / "red.png").unlink()
    LabelStore(store_path).close()
    assert_exports_version_1_rows(store_path)


def test_interrupted_migration_is_rolled_back(store_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(database, "update_item", lambda *_: 1 / 0)
        LabelStore(store_path)
    with LabelStore(store_path) as store:
        assert store.database.fetch_one("PRAGMA user_version") == (2,)
    assert_exports_version_1_rows(store_path)
