"""A chat's history, kept within the context."""

from collections.abc import Callable
from dataclasses import replace

from pagemoe.chat.messages import Message
from pagemoe.options import SamplingParams
from pagemoe.serving.sequence import Event, Sequence
from pagemoe.serving.service import Service

_REPLY_SHARE = 4  # old turns go until this part of the context is free for the reply


class Conversation:
    """Each turn is `ask`, then `finish`. The service finds the earlier turns' KV cache by their tokens."""

    def __init__(
        self,
        service: Service,
        system: str | None,
        params: SamplingParams,
        max_new_tokens: int | None,
        *,
        effort: str | None = None,
    ) -> None:
        self.effort = effort  # of reasoning; None leaves it to the template
        self._service, self._params, self._limit = service, params, max_new_tokens
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[Message] = []
        self._asked: list[Message] = []
        self.dropped = 0  # messages, by the last `ask`

    def reset(self) -> None:
        self._history = []

    def ask(self, text: str, show: Callable[[Event], None]) -> Sequence:
        """Queue a reply. A message that is refused leaves the history as it was."""
        prompts, context = self._service.prompts, self._service.scheduler.limits.context
        asked = [*self._history, {"role": "user", "content": text}]
        room = context - min(self._limit or context, context // _REPLY_SHARE)
        for dropped in range(0, len(asked), 2):
            rendered = prompts.render(self._system + asked[dropped:], variables=prompts.thinking(self.effort))
            prompt = prompts.encode(rendered, rendered=True)
            if len(prompt) <= room:
                break
            room = min(room, context // 2)  # dropping any turn loses the cache, so make room for several more
        params = replace(self._params, max_new_tokens=min(self._limit or context, prompts.reply_limit(prompt, None)))
        sequence = self._service.new_sequence(
            prompt, params, show, parser=prompts.parser(rendered), end_tokens=prompts.end_tokens
        )
        self._service.scheduler.submit([sequence])
        self._asked, self.dropped = asked[dropped:], dropped
        return sequence

    def finish(self, sequence: Sequence) -> str:
        """Run the model until the reply ends, and say why it did. A turn that gave no text is forgotten."""
        reason = self._service.scheduler.finish(sequence)
        if sequence.text:
            self._history = [*self._asked, {"role": "assistant", "content": sequence.text}]
        return reason
