"""Text from an API, under the same cache, retries and caps as scores."""

from jaxfid.config.api import ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.core import Prompt
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.budget import Budget
from jaxfid.scorers.remote.endpoint import Endpoint
from jaxfid.scorers.remote.wire import NoAnswer, Request, Response
from jaxfid.store.atomic import storable
from jaxfid.store.store import Store


class ChatModel:
    def __init__(
        self, model: ModelSettings, api: ApiSettings, store: Store, budget: Budget, max_tokens: int
    ) -> None:
        self.name = model.name
        self._endpoint = Endpoint(model, api, store, budget)
        self._max_tokens = max_tokens

    def __call__(self, text: str) -> str:
        """The whole reply. One that is refused, empty or cut off raises, and is asked again."""
        endpoint = self._endpoint
        request = endpoint.provider.text_request(Prompt(None, text), self._max_tokens)
        if endpoint.has(request):
            return self._text(request, endpoint.stored(request))
        with endpoint.calling():
            if endpoint.has(request):
                return self._text(request, endpoint.stored(request))
            response = endpoint.alone(lambda: endpoint.try_out(request))
            reply = self._text(request, response)
            endpoint.accept(request, response)
            return reply

    def require_key(self) -> None:
        """Raises now if a call would fail for want of a key."""
        self._endpoint.address.key()

    def close(self) -> None:
        self._endpoint.close()

    def _text(self, request: Request, response: Response) -> str:
        try:
            reply = self._endpoint.provider.reply(failures.body_of(request, response))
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
