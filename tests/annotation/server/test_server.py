import asyncio
import json
import re
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

import pytest

from preferent.annotation.server import runner
from preferent.annotation.server.group_commit import GroupCommitter
from preferent.annotation.server.runner import serve_store
from preferent.data import media
from preferent.data.label_store.annotator_session import AnnotatorSession
from preferent.data.label_store.media_identity import hash_file, make_media_name
from preferent.data.label_store.store import LabelStore
from preferent.errors import ConfigError, DataError
from tests import tiny
from tests.annotation.scripted import (
    AnnotationClient,
    make_unlabeled_pairs,
    run_annotate_command,
    score_rudeness,
    write_ball_media,
)


@pytest.fixture
def client(build_store):
    with serve_store(build_store(make_unlabeled_pairs(3)), port=0) as url:
        yield AnnotationClient(url)


def write_image_pair(directory, first_path, second_path):
    row = {
        "prompt": "A ball",
        "response_a": media.make_image_completion(first_path),
        "response_b": media.make_image_completion(second_path),
    }
    return tiny.write_rows(directory / "p.jsonl", [row])


def get_prompt_text(question):
    return re.search(r"Q\d+", question["prompt"])[0]


def test_vote_is_idempotent_even_after_undo(client):
    question = client.fetch_question()
    assert [client.submit_vote(question)["progress"]["vote_count"] for _ in range(2)] == [1, 1]
    state = client.post_action("undo", idempotency_key=question["idempotency_key"])
    assert state["question"]["id"] == question["id"]
    assert client.submit_vote(question)["progress"]["vote_count"] == 0


def test_concurrent_votes_share_one_transaction(build_store):
    store = build_store(make_unlabeled_pairs(1), overlap=9)
    committer = GroupCommitter(store.database)

    async def commit_votes(keys_by_name, *other_writes):
        writes = [AnnotatorSession(store, name).prepare_vote(key, 1, [1, 0]) for name, key in keys_by_name]
        return await asyncio.gather(*map(committer.commit, [*writes, *other_writes]), return_exceptions=True)

    assert asyncio.run(commit_votes([("a", "1"), ("b", "2"), ("a", "3")])) == [True, True, False]
    errors = asyncio.run(commit_votes([("c", "4")], lambda connection: connection.execute("invalid")))
    assert [type(error) for error in errors] == [DataError, DataError]
    assert store.get_settings().vote_count == 2


def test_concurrent_annotators_lease_different_questions(client):
    states = [client.post_action("next", annotator=f"script {index}") for index in range(4)]
    assert len({state["question"]["id"] for state in states[:3]}) == 3
    assert (states[3]["question"], states[3]["leased_to_others"]) == (None, True)


def test_page_state_omits_model_names_and_old_labels(build_store):
    hidden_columns = {"model_a": "alpha", "model_b": "beta", "winner": "model_a", "source": "gamma"}
    store = build_store([row | hidden_columns for row in make_unlabeled_pairs(30)])
    with serve_store(store, port=0) as url:
        client, is_polite_first = AnnotationClient(url), set()
        state = client.post_action("next")
        while question := state["question"]:
            assert not any(word in json.dumps(state) for word in ("alpha", "beta", "gamma", "winner"))
            is_polite_first.add("please" in str(question["completions"][0]))
            state = client.submit_vote(question, score_rudeness)
    assert is_polite_first == {False, True}
    examples = [label.to_example() for label in store.iterate_labels()]
    assert {example.comparison_columns[0]["model_chosen"] for example in examples} == {"beta"}


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "elsewhere.invalid"},
        {"Host": "localhost.elsewhere.invalid"},
        {"Origin": "http://elsewhere.invalid"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
    ],
)
def test_foreign_host_or_origin_is_rejected(client, headers):
    assert client.send_request("api/next", {"annotator": "scripted"}, **headers).status == 403
    assert client.send_request("app.js", **headers).status == 403


def test_invalid_votes_are_not_saved(client):
    question = client.fetch_question()
    valid_body = {
        "annotator": "scripted",
        "question_id": question["id"],
        "idempotency_key": question["idempotency_key"],
        "scores": [1, 0],
    }
    for invalid_fields, expected_status in [
        ({"annotator": " "}, 400),
        ({"question_id": 99}, 400),
        ({"idempotency_key": "0"}, 400),
        ({"scores": [1]}, 400),
        ({"annotator": "x" * 5000}, 413),
    ]:
        assert client.send_request("api/vote", valid_body | invalid_fields).status == expected_status
    assert client.post_action("next")["progress"]["vote_count"] == 0


def test_non_loopback_address_requires_token(build_store, monkeypatch):
    class PublicAddress:
        is_loopback = is_unspecified = False

    # The server treats its address as public, and still listens on loopback.
    monkeypatch.setattr(runner, "ip_address", lambda _: PublicAddress)
    with serve_store(build_store(make_unlabeled_pairs(1)), port=0) as url:
        client = AnnotationClient(url)
        assert len(client.root_path) > 30
        assert client.fetch_question()
        assert client.send_request("app.js").status == 200
        for root_path in ("/", "/wrong/", client.root_path[:-2] + "/"):
            client.root_path = root_path
            assert client.send_request("").status == 403
            assert client.send_request("api/next", {"annotator": "s"}).status == 403


def test_only_registered_media_files_are_served(build_store, tmp_path):
    directory = tmp_path / "data"
    registered_paths = [write_ball_media(directory / f"{color}.png", color) for color in ("red", "blue")]
    private_path = write_ball_media(directory / "private.png", "green")
    store = build_store(write_image_pair(directory, "red.png", "blue.png"))
    with serve_store(store, port=0) as server_url:
        client = AnnotationClient(server_url)
        urls = [re.search('src="(.*?)"', html)[1] for html in client.fetch_question()["completions"]]
        assert {client.send_request(url).body for url in urls} == {
            path.read_bytes() for path in registered_paths
        }
        for name in [
            "red.png",
            "private.png",
            "../p.labels",
            "..%2Fp.labels",
            make_media_name(store.salt, "private.png", hash_file(private_path)),
        ]:
            assert client.send_request(f"media/{name}").status == client.send_request(name).status == 404
        write_ball_media(registered_paths[0], "green")
        registered_paths[1].rename(directory / "target.png")
        registered_paths[1].symlink_to(directory / "target.png")
        assert [client.send_request(url).status for url in urls] == [404, 404]


@pytest.mark.parametrize(
    ("path", "message"),
    [("../outside.png", "is outside"), ("p.jsonl", "unsupported media type"), ("no.png", "does not exist")],
)
def test_invalid_media_path_in_dataset_is_rejected(build_store, tmp_path, path, message):
    write_ball_media(tmp_path / "outside.png", "green")
    write_ball_media(tmp_path / "data" / "red.png", "red")
    with pytest.raises(DataError, match=f"line 1.*{message}"):
        build_store(write_image_pair(tmp_path / "data", "red.png", path))


def test_occupied_port_raises_config_error(tmp_path):
    with (
        LabelStore(tmp_path / "task.labels") as store,
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(ConfigError, match="free --port"),
    ):
        serve_store(store, port=listener.getsockname()[1]).__enter__()


def test_sigkill_under_load_neither_loses_nor_duplicates_votes(tmp_path):
    annotator_count = 20
    data_path = tiny.write_rows(tmp_path / "pairs.jsonl", make_unlabeled_pairs(3000))
    acknowledged_votes, in_flight_questions = [], {}

    def vote_until_disconnected(name, url):
        """Like the page, first retry the request that got no response."""
        client = AnnotationClient(url, name)
        try:
            question = in_flight_questions.get(name) or client.fetch_question()
            while True:
                in_flight_questions[name] = question
                state = client.submit_vote(question)
                assert state["saved"]
                acknowledged_votes.append((name, get_prompt_text(question)))
                question = state["question"]
        except OSError, HTTPException:
            return

    for min_vote_count in (80, 160, 240):
        with (
            ThreadPoolExecutor(annotator_count) as pool,
            run_annotate_command(data_path, "--port", 0, "--overlap", 2) as (server, url),
        ):
            futures = [
                pool.submit(vote_until_disconnected, f"script {index}", url)
                for index in range(annotator_count)
            ]
            while len(acknowledged_votes) < min_vote_count and not any(future.done() for future in futures):
                time.sleep(0.005)
            was_under_load = server.poll() is None and all(future.running() for future in futures)
            server.kill()
            assert server.wait() == -signal.SIGKILL
        assert [future.result() for future in futures] == [None] * annotator_count
        assert was_under_load

        with LabelStore(tmp_path / "pairs.labels") as store:
            assert store.database.fetch_one("PRAGMA integrity_check") == ("ok",)
            labels = list(store.iterate_labels())
        stored_votes = Counter(
            (vote.annotator, label.question.prompt) for label in labels for vote in label.votes
        )
        in_flight_votes = {
            (name, get_prompt_text(question)) for name, question in in_flight_questions.items()
        }
        assert set(acknowledged_votes) <= set(stored_votes) <= set(acknowledged_votes) | in_flight_votes
        assert set(stored_votes.values()) == set(Counter(acknowledged_votes).values()) == {1}
        assert len(acknowledged_votes) >= min_vote_count
        for label in labels:
            chosen_index = 1 if label.compute_preference() < 0.5 else 0
            assert "please" in label.question.completions[chosen_index]


def test_sigterm_prints_status_and_exits_with_zero(tmp_path):
    data_path = tiny.write_rows(tmp_path / "pairs.jsonl", make_unlabeled_pairs(2))
    with run_annotate_command(data_path, "--port", 0) as (server, url):
        client = AnnotationClient(url)
        client.submit_vote(client.fetch_question())
        assert server.poll() is None
        server.terminate()
        assert "1 of 2 questions done" in server.stdout.read()
        assert server.wait() == 0
