"""From a PDF to a typed event, and questions about it in later runs.

    handfast dev examples/invoice/agents.py
    echo '{"case": "7"}' | handfast publish invoice.received - --attach document=examples/invoice/invoice.pdf \\
        --wait invoice.read
    echo '{"case": "7", "text": "What is it for?"}' | handfast publish invoice.questioned - --wait invoice.explained

It needs a model that reads PDFs, in HANDFAST_MODEL, and its provider's key.
"""

from datetime import date
from decimal import Decimal

from pydantic import Field

from handfast import Blob, Context, Escalate, Event, agent
from handfast.llm import File


class Received(Event, name="invoice.received"):
    case: str
    document: Blob


class Invoice(Event, name="invoice.read"):
    supplier: str
    number: str
    due: date
    total: Decimal = Field(gt=0, description="The amount to pay, with tax.")
    currency: str = Field(pattern="^[A-Z]{3}$")


class Question(Event, name="invoice.questioned"):
    case: str
    text: str


class Explanation(Event, name="invoice.explained"):
    text: str


@agent(owner="payables", errors={"LLM_INVALID_OUTPUT": Escalate(to="payables")})
async def read_invoice(received: Received, ctx: Context) -> Invoice:
    """Reads the supplier, the number, the due date and the total from an invoice."""
    return await ctx.llm.ask(["Read this invoice.", File(received.document)], output=Invoice, thread=received.case)


@agent(owner="payables")
async def explain(question: Question, ctx: Context) -> Explanation:
    """Answers a question about an invoice. The thread has the PDF and the earlier questions."""
    return Explanation(text=await ctx.llm.ask(question.text, system="Answer briefly.", thread=question.case))
