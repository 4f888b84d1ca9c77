"""The page's HTTP API. A write is committed before its response, which holds the annotator's next state."""

import secrets
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from preferent import rendering
from preferent.annotation.run_state import RunState
from preferent.annotation.server.group_commit import GroupCommitter
from preferent.annotation.server.leases import LeaseManager
from preferent.annotation.server.serializers import JsonObject, serialize_agreement, serialize_question
from preferent.common.hashing import hash_text
from preferent.data import media
from preferent.data.label_store.annotator_session import AnnotatorSession
from preferent.data.label_store.store import LabelStore
from preferent.errors import DataError, UserError
from preferent.rendering.diff import render_diff
from preferent.rendering.markdown import render_markdown

QuestionId = Annotated[int, Field(ge=0, lt=2**63)]


class AnnotatorRequest(BaseModel):
    """`revisit_after` asks for the annotator's next skipped question with an id above that value."""

    annotator: str
    revisit_after: QuestionId | None = None


class QuestionRequest(AnnotatorRequest):
    question_id: QuestionId


class IdempotentRequest(AnnotatorRequest):
    idempotency_key: Annotated[str, Field(pattern=r"^[0-9a-f-]{1,64}$")]


class VoteRequest(IdempotentRequest, QuestionRequest):
    """`scores` is in display order, and None for a skip."""

    scores: list[int] | None


def create_app(store: LabelStore, run_state: RunState | None = None) -> FastAPI:
    """Short handlers are coroutines: the store serializes them anyway, and threads contend for the GIL."""
    app, leases, committer = FastAPI(openapi_url=None), LeaseManager(), GroupCommitter(store.database)
    # Idempotency keys identify the store, so that a stale page cannot vote in another store on the same port.
    key_prefix = f"{hash_text(store.salt):016x}-"

    def build_status(session: AnnotatorSession) -> JsonObject:
        settings, history = store.get_settings(), session.get_history()
        return {
            "guidelines": settings.guidelines and render_markdown(settings.guidelines),
            "progress": {
                "vote_count": settings.vote_count,
                "required_votes": settings.required_votes,
                "annotator_vote_count": history.vote_count,
                "annotator_skip_count": history.skip_count,
            },
            "last_idempotency_key": history.last_idempotency_key,
            "run": run_state and run_state.serialize_for(session.normalized_name),
        }

    def build_page_state(session: AnnotatorSession, revisit_after: int | None = None) -> JsonObject:
        skipped_id = None if revisit_after is None else session.find_skipped_question(revisit_after)
        question = None
        if question_id := skipped_id or next(iter(leases.acquire_questions(session)), None):
            display_order = session.get_display_order(question_id)
            question = serialize_question(store, store.get_question(question_id), display_order) | {
                "id": question_id,
                "item_id": session.get_item_id(question_id),
                "idempotency_key": key_prefix + secrets.token_hex(16),
                "was_skipped": bool(skipped_id),
            }
        return build_status(session) | {
            "annotator": session.name,
            "question": question,
            "leased_to_others": not question and bool(session.list_pending_questions(1)),
        }

    @app.post("/api/next")
    async def get_next_question(request: AnnotatorRequest) -> Response:
        session = AnnotatorSession(store, request.annotator)
        return JSONResponse(build_page_state(session, request.revisit_after))

    @app.post("/api/vote")
    async def submit_vote(request: VoteRequest) -> Response:
        if not request.idempotency_key.startswith(key_prefix):
            raise DataError("This address now serves another label store. Reload the page.")
        session = AnnotatorSession(store, request.annotator)
        is_saved = await committer.commit(
            session.prepare_vote(request.idempotency_key, request.question_id, request.scores)
        )
        return JSONResponse(build_page_state(session, request.revisit_after) | {"saved": is_saved})

    @app.post("/api/undo")
    async def undo_vote(request: IdempotentRequest) -> Response:
        session = AnnotatorSession(store, request.annotator)
        leases.undo_vote(session, request.idempotency_key)
        return JSONResponse(build_page_state(session))

    @app.post("/api/status")
    async def get_status(request: AnnotatorRequest) -> Response:
        """Unlike `next`, this does not renew the annotator's lease."""
        return JSONResponse(build_status(AnnotatorSession(store, request.annotator)))

    @app.post("/api/release")
    async def release_lease(request: AnnotatorRequest) -> None:
        leases.shorten_lease(AnnotatorSession(store, request.annotator))

    @app.post("/api/diff")
    def get_diff(request: QuestionRequest) -> Response:
        display_order = AnnotatorSession(store, request.annotator).get_display_order(request.question_id)
        if len(display_order) != 2:
            raise DataError(f"A diff needs 2 completions, and this question has {len(display_order)}.")
        completions = store.get_question(request.question_id).completions
        return JSONResponse(render_diff(*(completions[index] for index in display_order)))

    @app.post("/api/agreement")
    def get_agreement(request: AnnotatorRequest) -> Response:
        return JSONResponse(serialize_agreement(store, AnnotatorSession(store, request.annotator)))

    @app.get("/media/{name}")
    def get_media_file(name: str) -> FileResponse:
        path = store.find_media_file(name)
        if path is None or not (content_type := media.get_content_type(path.name)):
            raise HTTPException(404)
        return FileResponse(path, media_type=content_type)

    @app.get("/messages.css")
    async def get_message_stylesheet() -> Response:
        return Response(files(rendering).joinpath("messages.css").read_bytes(), media_type="text/css")

    @app.exception_handler(UserError)
    def handle_user_error(_: Request, error: UserError) -> PlainTextResponse:
        # A request's JSON may contain lone surrogates, which UTF-8 cannot encode.
        return PlainTextResponse(str(error).encode(errors="backslashreplace"), 400)

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app
