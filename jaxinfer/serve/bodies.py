"""The bodies of requests. A field that is not listed here is refused, unless it is null."""

import dataclasses
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from jaxinfer.api.llm import LLM
from jaxinfer.api.request_builder import Chat
from jaxinfer.core.errors import CheckpointError, RequestError
from jaxinfer.core.limits import MAX_SERVED_LOGPROBS, MAX_SERVED_SAMPLES
from jaxinfer.core.quoting import excerpt
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.serve.errors import ApiError

Top = Annotated[int, Field(ge=0, le=MAX_SERVED_LOGPROBS)]
_SAMPLING_FIELDS = {each.name for each in dataclasses.fields(SamplingParams)} - {"logprobs"}


class Body(pydantic.BaseModel, extra="forbid", strict=True):
    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = excerpt(".".join(map(str, first["loc"]))) or None
            cause = "jaxinfer does not implement this parameter" if first["type"] == "extra_forbidden" else first["msg"]
            raise ApiError(400, f"{param or 'The body'}: {cause}.", param=param) from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = True  # it is enforced either way
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @property
    def structure(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError("In response_format, the type json_schema and the field json_schema go together.")
        if self.json_schema:
            return {"json": self.json_schema.definition}
        return {"json_object": True} if self.type == "json_object" else None


class Generation(Body):
    """What both kinds of completion take. SamplingParams checks the fields that it has too."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_SERVED_SAMPLES)] = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    max_tokens: int | None = None
    temperature: Any = None
    top_p: float | None = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: str | list[str] | None = None
    logit_bias: Any = None
    user: str = ""  # this and the others like it change nothing in an answer
    # Beyond OpenAI's, with vLLM's names.
    top_k: Any = None
    min_p: Any = None
    repetition_penalty: Any = None
    min_tokens: Any = None
    ignore_eos: Any = None
    stop_token_ids: list[int] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: Any = None
    skip_special_tokens: Any = None
    include_stop_str_in_output: Any = None

    @property
    def has_grammar(self) -> bool:
        return self.response_format.type != "text" or self.structured_outputs is not None

    def sampling_params(self, llm: LLM, **own: Any) -> SamplingParams:
        """The checkpoint's generation config gives what the request does not."""
        given = {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_FIELDS}
        given |= {name: value for name, value in own.items() if value is not None}
        if structure := self.response_format.structure:
            if "structured_outputs" in given:
                raise RequestError("Give either response_format or structured_outputs, and not both.")
            given["structured_outputs"] = structure
        # OpenAI allows these three.
        given |= {"stop": None} if self.stop == "" else {}
        given |= {"top_p": 1, "top_k": 1} if self.top_p == 0 else {}
        given |= {"seed": self.seed % 2**63} if self.seed else {}
        try:
            base = llm.default_sampling_params
        except CheckpointError:  # which says to give settings of one's own
            if self.temperature is None:
                raise
            base = SamplingParams()
        if base.temperature == 0 and given.keys() & {"top_k", "top_p", "min_p"}:  # which would have no effect
            base = dataclasses.replace(base, temperature=1)
        return dataclasses.replace(dataclasses.replace(base, stop=None) if self.has_grammar else base, **given)


class TextBody(Generation):
    prompt: Any
    max_tokens: int = 16
    echo: bool = False
    logprobs: Top | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        """Each should be a text or a list of token ids."""
        is_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return self.prompt if is_several else [self.prompt]

    @property
    def is_only_echo(self) -> bool:
        return self.echo and self.max_tokens == 0

    def params(self, llm: LLM) -> SamplingParams:
        if self.best_of not in (None, self.n):
            raise ApiError(400, "jaxinfer does not implement a best_of that differs from n.", param="best_of")
        scores = {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}
        return self.sampling_params(llm, max_tokens=1 if self.is_only_echo else self.max_tokens, **scores)


class Conversation(Body):
    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @property
    def turns(self) -> list[dict[str, Any]]:
        if not self.messages:
            raise ApiError(400, "messages must have at least one message.", param="messages")
        return [each | {"role": "system"} if each.get("role") == "developer" else each for each in self.messages]

    @property
    def chat(self) -> Chat:
        if "chat_template" in self.chat_template_kwargs:
            raise ApiError(400, "A request cannot bring a chat template of its own.", param="chat_template_kwargs")
        ends = {
            name: getattr(self, name)
            for name in self.model_fields_set & {"add_generation_prompt", "continue_final_message"}
        }
        return Chat(self.chat_template_kwargs | ends, self.tools or None, self.tool_choice)


class ChatBody(Generation, Conversation):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    parallel_tool_calls: bool = True
    store: Literal[False] = False
    metadata: dict[str, str] = {}
    prompt_cache_key: str = ""
    safety_identifier: str = ""
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = ["text"]

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or self.tool_choice not in ("auto", "none")

    @property
    def wants_all_text(self) -> bool:
        """These two ask for what the parts of a reply leave out."""
        return self.include_stop_str_in_output is True or self.skip_special_tokens is False

    def params(self, llm: LLM) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self.tools and self.tool_choice in ("auto", "required") and not self.parallel_tool_calls:
            raise ApiError(
                400,
                "Only a tool_choice that names a function holds a reply to one tool call.",
                param="parallel_tool_calls",
            )
        if self.tools and self.tool_choice != "none" and (super().has_grammar or self.wants_all_text):
            raise RequestError(
                "A reply is not searched for tool calls under response_format, structured_outputs, "
                "include_stop_str_in_output or skip_special_tokens=false. Leave that out, or set tool_choice to none."
            )
        top = self.top_logprobs if self.logprobs else None
        return self.sampling_params(llm, max_tokens=self.max_completion_tokens, logprobs=top)


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
