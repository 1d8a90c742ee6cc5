"""`chat`: a conversation in the terminal."""

import bisect
import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import runtime_core
from runtime_core import Error, PromptError, PromptTooLong
from runtime_core.cli import terminal
from runtime_core.cli.answer import first_messages, read_images, user_message, write_answer
from runtime_core.cli.conversation import Conversation, Turn
from runtime_core.cli.editor import Editor
from runtime_core.cli.options import History, Images, LoadingFlags, System, with_groups
from runtime_core.cli.sampling import SamplingFlags

_HELP = """\
/system [TEXT]  Show or set the system message; /system "" removes it
/image FILE     Add a picture to the next message
/retry          Answer the last message again
/clear          Start a new conversation
/save FILE      Save the conversation, with its pictures
/load FILE      Go on with a saved conversation
/help, /?       Show this
/bye, /exit     Leave, as Ctrl-D does

Ctrl-C stops an answer. For several lines, end each with \\ or put them between \""" and \""".
To send a message that looks like a command, begin it with a space."""
_EXITS = ("/bye", "/exit", "/quit")
_LIKE_A_COMMAND = re.compile(r"/(?!(no_)?think$)[A-Za-z][\w-]*")  # Qwen3 is told /think or /no_think in a message


@with_groups
def chat(
    loading: LoadingFlags, sampling: SamplingFlags, system: System = None, image: Images = None, history: History = True
) -> None:
    """Hold a conversation in the terminal.

    runtime-core chat HuggingFaceTB/SmolLM2-135M-Instruct --system "Be brief."
    """
    converse(loading, sampling, system, image or [], keeps_history=history)


def converse(
    loading: LoadingFlags, sampling: SamplingFlags, system: str | None, pictures: list[Path], *, keeps_history: bool
) -> None:
    options = sampling.keywords()
    options["lora"] = [adapter.name for adapter in loading.adapters()]
    images = read_images(pictures)
    editor = Editor(keeps_history=keeps_history)
    with loading.load() as llm:
        session = _Chat(llm, options, system, images, is_typed=editor.is_interactive)
        if editor.is_interactive:
            terminal.note(f"Running on {llm.device}. /help lists the commands, and /bye or Ctrl-D leaves.")
        while (line := editor.read()) is not None and line.strip() not in _EXITS:
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    session.take(line)
            except Error as error:
                if not (editor.is_interactive or isinstance(error, PromptError)):  # a person may still want to /save
                    raise
                terminal.note(f"error: {error}")


class _Chat:
    def __init__(
        self,
        llm: "runtime_core.LLM",
        options: dict[str, Any],
        system: str | None,
        images: list[bytes],
        *,
        is_typed: bool,
    ) -> None:
        self._llm = llm
        self._options = options
        self._is_typed = is_typed
        self._conversation = Conversation(system)
        self._images = images  # for the next message
        self._dropped = 0  # how many of the first turns the model no longer sees
        self._check(system, images)  # so that a bad template fails before any typing

    def take(self, line: str) -> None:
        """Run a command, or answer a message."""
        if not line.strip():
            return
        word, argument, *_ = *line.strip().split(maxsplit=1), ""
        plain: dict[str, Callable[[], None]] = {
            **dict.fromkeys(["/help", "/?"], lambda: terminal.note(_HELP)),
            **dict.fromkeys(["/retry", "/regen"], self._retry),
            "/clear": self._clear,
        }
        with_a_file = {"/image": self._add_image, "/save": self._save, "/load": self._load}
        if word in plain and not argument:
            plain[word]()
        elif line[0].isspace():
            self._ask(line.strip())
        elif word in with_a_file:
            with_a_file[word](_typed_path(word, argument))
        elif word == "/system":
            self._set_system(argument)
        elif not self._is_typed:  # a script's line that is no command is a message, whatever it looks like
            self._ask(line.strip())
        elif word in plain or word in _EXITS:
            raise PromptError(f"{word} takes nothing after it", remedy="begin with a space to send this as a message")
        elif _LIKE_A_COMMAND.fullmatch(word) and not os.path.lexists(word):
            remedy = "/help lists them; begin with a space to send this as a message"
            raise PromptError(f"there is no command {word:.40}", remedy=remedy)
        else:
            self._ask(line.strip())

    def _ask(self, question: str) -> None:
        turns = self._conversation.turns
        if turns and turns[-1].answer is None:
            turns.pop()
        turns.append(Turn(question, self._images))
        self._images = []
        self._answer()

    def _retry(self) -> None:
        turns = self._conversation.turns
        if not turns:
            raise PromptError("there is nothing to retry", remedy="send a message first")
        earlier = turns[-1]
        turns[-1] = dataclasses.replace(earlier, answer=None)
        try:
            self._answer()
        finally:
            if turns[-1].answer is None:
                turns[-1] = earlier
        if turns[-1].answer == earlier.answer:
            terminal.note("note: the answer is the same; answers vary with a --temp above 0 and no --seed")

    def _answer(self) -> None:
        """Answer the last turn. After Ctrl-C, it keeps what was shown."""
        self._make_room()
        turns = self._conversation.turns
        pieces: list[str] = []
        try:
            write_answer(self._llm, self._conversation.messages(self._dropped), self._options, pieces)
        except KeyboardInterrupt:
            if not any(pieces):
                raise
        turns[-1] = dataclasses.replace(turns[-1], answer="".join(pieces))

    def _make_room(self) -> None:
        """Drop early turns if the answer would have too little room.

        Half of the room for earlier turns is freed at once, since each drop makes the model read the rest again.
        """
        context = self._llm.ctx_size
        limit = context - min(context // 4, self._options["max_tokens"] or context)
        last = len(self._conversation.turns) - 1
        if self._dropped == last or self._tokens(self._dropped) <= limit:
            return
        if (alone := self._tokens(last)) > context:
            raise PromptTooLong(
                f"the message alone does not fit the context of {context} tokens",
                remedy="shorten it, or start again with a larger --ctx-size",
            )
        target = (alone + limit) / 2
        self._dropped = bisect.bisect_left(range(last), True, self._dropped, key=lambda n: self._tokens(n) <= target)
        terminal.note(
            f"note: the context of {context} tokens is nearly full, "
            f"so the model no longer sees the first {self._dropped} of {last + 1} turns"
        )

    def _tokens(self, start: int) -> float:
        try:
            prompt = self._llm.apply_chat_template(self._conversation.messages(start), **self._options)
        except PromptTooLong:  # its pictures alone are
            return math.inf
        return len(self._llm.tokenize(prompt))

    def _clear(self) -> None:
        self._conversation, self._images, self._dropped = Conversation(self._conversation.system), [], 0

    def _set_system(self, text: str) -> None:
        if text:
            system = None if text in ('""', "''") else text
            self._check(system, [])
            self._conversation.system = system
        system = self._conversation.system
        terminal.note("There is no system message." if system is None else f"The system message is: {system}")

    def _add_image(self, path: Path) -> None:
        images = read_images([path])
        self._check(None, images)
        self._images += images

    def _save(self, path: Path) -> None:
        try:
            self._conversation.save(path)
        except Error as error:
            raise PromptError(error.cause, remedy=error.remedy) from error
        terminal.note(f"Saved the conversation as {path}.")

    def _load(self, path: Path) -> None:
        conversation = Conversation.load(path)
        self._check(conversation.system, [])
        for image in (image for turn in conversation.turns for image in turn.images):
            self._check(None, [image])
        self._conversation, self._images, self._dropped = conversation, [], 0
        count = len(conversation.turns)
        terminal.note(f"Loaded {count} turn{'s' * (count != 1)} from {path}.")
        for turn in conversation.turns[-1:]:
            terminal.write_aside(f"> {turn.question:.200}\n{turn.answer or ''}\n")

    def _check(self, system: str | None, images: list[bytes]) -> None:
        """Raise `PromptError` now for what would otherwise fail every later message."""
        try:
            self._llm.apply_chat_template([*first_messages(system), user_message("Hello", images)], **self._options)
        except Error as error:
            raise PromptError(error.cause, remedy=error.remedy) from error


def _typed_path(command: str, text: str) -> Path:
    """A terminal quotes the path of a file that is dropped into it, or escapes its spaces and brackets."""
    if not (path := text.strip(" '\"")) or "\0" in path:
        raise PromptError(f"{command} needs a file", remedy=f"type {command} FILE")
    return Path(path if os.name == "nt" or os.path.exists(path) else re.sub(r"\\(.)", r"\1", path))
