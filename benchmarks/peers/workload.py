"""This module defines the work that every system does. Handlers do nothing, and each payload is about 1 KB.

Workload R is a contract renewal: sales runs first, then finance, legal and support in parallel, and then a join.
The other shapes are a chain of steps, and a map with one step for each item.
"""

import random

from pydantic import BaseModel

NOTES = random.Random(0).randbytes(475).hex()
CHAIN_LENGTH = 10
ITEM_COUNT = 100
EXPECTED_TOTALS = {"chain": CHAIN_LENGTH, "calls": CHAIN_LENGTH, "map": ITEM_COUNT, "scatter": ITEM_COUNT}


class Request(BaseModel):
    run_id: str
    notes: str = NOTES


class Proposal(BaseModel):
    run_id: str
    amount: int
    notes: str


class Review(BaseModel):
    team: str
    ok: bool
    notes: str


class LegalReview(BaseModel):
    risk: str
    notes: str


class Parts(BaseModel):
    proposal: Proposal
    finance: Review
    legal: LegalReview
    support: Review


class Package(BaseModel):
    run_id: str
    risk: str
    notes: str


async def sales(request: Request) -> Proposal:
    return Proposal(run_id=request.run_id, amount=1000, notes=NOTES)


async def finance(proposal: Proposal) -> Review:
    return Review(team="finance", ok=True, notes=NOTES)


async def legal(proposal: Proposal) -> LegalReview:
    return LegalReview(risk="high", notes=NOTES)


async def support(proposal: Proposal) -> Review:
    return Review(team="support", ok=True, notes=NOTES)


async def join(parts: Parts) -> Package:
    return Package(run_id=parts.proposal.run_id, risk=parts.legal.risk, notes=NOTES)


REVIEWERS = {"finance": finance, "legal": legal, "support": support}


def check_result(workload: str, request: Request, result) -> None:
    """Raise an error unless the result is right: the request's own package in workload R, and a total otherwise."""
    if workload == "R":
        correct = result.run_id == request.run_id and result.risk == "high"
    else:
        correct = result == EXPECTED_TOTALS[workload]
    if not correct:
        raise ValueError(f"Run {request.run_id} of workload {workload} returned a wrong result: {result!r}")
