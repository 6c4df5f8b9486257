"""Text that an API model writes, under the same cache, retries and caps as its scores."""

from collections.abc import Generator, Sequence
from contextlib import closing

from jaxfid.config.api import ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.core import Conversation, Generated, Prompt, Readout, Score
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.batch import Batch
from jaxfid.scorers.remote.budget import Budget
from jaxfid.scorers.remote.client import Client
from jaxfid.scorers.remote.provider import NoAnswer, Request, Response
from jaxfid.scorers.remote.readers import Answers, Case, LabelReader
from jaxfid.store.atomic import storable
from jaxfid.store.store import Store


class TextReader(LabelReader):
    """Reads a greedy reply as it stands, and gives it as a score's note. It has no periods."""

    method = "text"
    needs_an_answer = False

    def __init__(self, client: Client, max_tokens: int) -> None:
        super().__init__(client, Readout(), period=1)
        self.key, self._max_tokens = f"{client.asking}:text", max_tokens

    def _asked_pins(self) -> list[str]:
        return []

    def _request(self, prompt: Conversation, unedited: Conversation) -> Request:
        return self.provider.request(prompt, self._max_tokens, "greedy")

    def draws(self, case: Case) -> list[Request]:
        return [self.request(case)]

    def read(self, request: Request, response: Response, prompt: Conversation) -> Generated:
        reply = self.provider.reply(failures.answer_body(request, response))
        # llama.cpp repeats the prefill.
        text = reply.text if self.provider.raw else reply.text.removeprefix(prompt.prefill)
        if not text.strip():
            why = "; its tokens may all have gone on reasoning" if reply.cut_short else ""
            raise NoAnswer(f"the reply has no text{why}", of_prompt=True)
        return Generated(storable(text), reply.cut_short)

    def score(self, case: Case, answers: Answers) -> Score:
        reply = self.read(*answers[0], case.prompt)
        return Score(*case, {"cut_short": reply.cut_short}, note=reply.text)


def written(batch: Batch, prompts: Sequence[Conversation]) -> Generator[Generated, None, None]:
    """The replies of a `TextReader`'s batch, in the order of its prompts."""
    arrived: dict[Conversation, Score] = {}
    with closing(batch.scores()) as scores:
        for prompt in prompts:
            while prompt not in arrived:
                score = next(scores)
                arrived[score.prompt] = score
            if (score := arrived[prompt]).status == "ok":
                yield Generated(score.note or "", bool(score.values["cut_short"]))
            else:
                yield Generated(status=score.status, note=score.note)


class ChatModel:
    """Answers one message at a time."""

    def __init__(
        self, model: ModelSettings, api: ApiSettings, store: Store, budget: Budget, max_tokens: int
    ) -> None:
        self.name, self._max_tokens = model.name, max_tokens
        self._client = Client(model, api, store, budget)

    def __call__(self, text: str) -> str:
        """The whole reply. One that is refused, empty or cut off raises, and is asked again."""
        client = self._client
        request = client.provider.request(Prompt(None, text), self._max_tokens, "text")
        if not client.has(request):
            with client.calling():
                if not client.has(request):
                    response = client.call_aside(request)
                    self._read(request, response)  # Raises, so that a bad reply is not accepted.
                    client.accept(request, response)
        return self._read(request, client.use(request))

    def require_key(self) -> None:
        """Raises now if a call would fail for want of a key."""
        self._client.address.key()

    def close(self) -> None:
        self._client.close()

    def _read(self, request: Request, response: Response) -> str:
        try:
            reply = self._client.provider.reply(failures.answer_body(request, response))
            if reply.cut_short:
                raise NoAnswer("the reply was cut off at the token limit")
            if not reply.text.strip():
                raise NoAnswer("the reply is empty")
        except NoAnswer as reason:
            advice = (
                "Choose another model."
                if reason.of_prompt
                else "Raise system_prompts.reflector_max_tokens, or choose another model."
            )
            raise JaxfidError(f"{self.name} gave no usable text: {reason}. {advice}") from None
        return storable(reply.text)
