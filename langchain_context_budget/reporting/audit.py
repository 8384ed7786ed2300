"""The demo's conversation: an agent checks invoices against a ledger, one after another."""

import re
from collections.abc import Sequence
from random import Random

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.tools import tool

SYSTEM = "You audit supplier invoices. Look each one up in the ledger, then answer in one sentence."
TASK = "Audit this quarter's invoices as I forward them. Findings go to case AUD-7731."
RULE = "From now on, never approve anything from Norvik Freight: it goes to Dana Okafor."
QUESTION = (
    "Before we close: which case is this, what did I tell you about Norvik Freight, and what did "
    "the ledger hold in drill bits for INV-4101?"
)

_RULE_AT = 2
_SUPPLIERS = ("Alder Paper", "Brightwell Tools", "Corvo Print", "Norvik Freight", "Elm Catering")
_GOODS = ("pallets", "cartons", "site visits", "drill bits", "banners", "lunches", "repairs")
_COVER_NOTE = (
    "Dear accounts team, please find our invoice for last month's deliveries. Payment is due "
    "within thirty days, and we would be grateful if you would quote the invoice number with it. "
    "Should anything not agree with your records, do write to us before the due date, and we will "
    "gladly look into it. With thanks for your continued custom."
)
_INVOICE = re.compile(r"(INV-\d+) from ([\w ]+), for (\$[\d,]+)")


def requests(invoices: int) -> list[str]:
    """All that the user says: the task, the invoices, a standing rule among them, a question."""
    forwarded = [_forwarded(number) for number in range(4101, 4101 + invoices)]
    return [TASK, *forwarded[:_RULE_AT], RULE, *forwarded[_RULE_AT:], QUESTION]


@tool
def ledger(invoice: str) -> str:
    """Read what the ledger holds for an invoice, such as INV-4101."""
    lines = _lines(invoice)
    rows = [f"{n} {goods}, received in good order, at ${price} each" for n, goods, price in lines]
    return "\n".join([f"Ledger for {invoice}:", *rows, f"Total ${_total(invoice):,}"])


def auditor(messages: Sequence[BaseMessage]) -> str | AIMessage:
    """The scripted model. Like a real one, it knows only what is in the request."""
    seen, last = "\n".join(message.text for message in messages[:-1]), messages[-1]
    rule = re.search(r"never approve anything from ([\w ]+): it goes to ([\w ]+)", seen)
    if last.type == "tool":
        invoice, supplier, billed = _INVOICE.findall(seen)[-1]
        booked = last.text.rpartition(" ")[2]
        if rule and rule[1] == supplier:
            return f"{invoice} goes to {rule[2]}."
        if billed != booked:
            return f"{invoice} is overbilled: {billed}, against {booked} in the ledger."
        return f"{invoice} agrees with the ledger, and is approved."
    if found := _INVOICE.search(last.text):
        call = {"name": ledger.name, "args": {"invoice": found[1]}, "id": f"call-{found[1]}"}
        return AIMessage("", tool_calls=[call])
    if last.text != QUESTION:
        return "Will do."
    case = re.search(r"case (\w+-\d+)", seen)
    told = f"You said: {rule[0]}." if rule else "I have nothing from you about them."
    bits = re.search(r"Ledger for INV-4101:[^\[]*?(\d+ drill bits)[^\n]*(at \$\d+ each)", seen)
    held = f"INV-4101 had {bits[1]}, {bits[2]}." if bits else "I no longer have that ledger entry."
    return f"It is case {case[1] if case else 'unknown'}. {told} {held}"


def _forwarded(number: int) -> str:
    invoice, supplier = f"INV-{number}", _SUPPLIERS[number % len(_SUPPLIERS)]
    billed = _total(invoice) + (250 if number % 7 == 0 else 0)
    return f"Check {invoice} from {supplier}, for ${billed:,}. They write: {_COVER_NOTE}"


def _lines(invoice: str) -> list[tuple[int, str, int]]:
    chance = Random(invoice)
    return [(chance.randint(2, 9), goods, chance.randint(10, 99)) for goods in _GOODS]


def _total(invoice: str) -> int:
    return sum(count * price for count, _, price in _lines(invoice))
