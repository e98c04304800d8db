"""What an operator sees: Prometheus metrics, and a line of JSON for each request. Neither holds an image or a label."""

import time
from collections import Counter as Tally

import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

OUTCOMES = ("answered", "replayed", "refused", "unreadable")
LONGEST_PATH = 200


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("clip_disco_requests", "Requests to /predict", ["status"], registry=registry)
        self.seconds = Histogram("clip_disco_request_seconds", "Time to answer /predict", registry=registry)
        self.images = Counter("clip_disco_images", "Images, by what became of them", ["outcome"], registry=registry)
        self.queued = Gauge("clip_disco_queued_images", "Being uploaded, decoded or answered", registry=registry)
        self.remembered = Gauge("clip_disco_guard_queries", "Queries in the guard's memory", registry=registry)
        for outcome in OUTCOMES:
            self.images.labels(outcome)


class Monitor:
    """ASGI middleware. A handler leaves the `caller` and its images' `outcomes` in the request's state."""

    def __init__(self, app: ASGIApp, metrics: Metrics, has_log: bool) -> None:
        self._app, self._metrics = app, metrics
        steps: list = [structlog.processors.TimeStamper("iso", key="time"), structlog.processors.JSONRenderer()]
        self._log = structlog.wrap_logger(structlog.PrintLogger(), steps) if has_log else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status, state = time.perf_counter(), 500, scope.setdefault("state", {})

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, sending)
        finally:
            seconds, outcomes = time.perf_counter() - start, Tally(state.get("outcomes", ()))
            if scope["path"] == "/predict":
                self._metrics.requests.labels(status).inc()
                self._metrics.seconds.observe(seconds)
            for outcome, count in outcomes.items():
                self._metrics.images.labels(outcome).inc(count)
            if self._log:
                request = {"method": scope["method"], "path": scope["path"][:LONGEST_PATH], "status": status}
                who = {"address": (scope.get("client") or [None])[0], "caller": state.get("caller")}
                self._log.info("request", **request, **who, seconds=round(seconds, 4), **outcomes)
