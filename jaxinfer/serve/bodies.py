"""The bodies of requests. A field that is not listed here is refused, unless it is null."""

import dataclasses
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from jaxinfer.api.llm import LLM
from jaxinfer.api.request_builder import Chat
from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_SERVED_LOGPROBS, MAX_SERVED_SAMPLES
from jaxinfer.core.quoting import excerpt
from jaxinfer.sampling.params import RANGES, SamplingParams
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
    top_p: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    seed: Any = None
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

    def sampling_params(self, llm: LLM, **own: Any) -> SamplingParams:
        """With no sampling setting, the checkpoint's generation config applies."""
        given = {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_FIELDS}
        if structure := self.response_format.structure:
            if "structured_outputs" in given:
                raise RequestError("Give either response_format or structured_outputs, and not both.")
            given["structured_outputs"] = structure
        base = SamplingParams() if given.keys() & RANGES.keys() else llm.default_sampling_params
        return dataclasses.replace(base, **given | {name: value for name, value in own.items() if value is not None})


class TextBody(Generation):
    prompt: Any
    max_tokens: int = 16
    echo: bool = False
    logprobs: Top | None = None
    best_of: Literal[1] = 1

    @property
    def prompts(self) -> list[Any]:
        """Each should be a text or a list of token ids."""
        is_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return self.prompt if is_several else [self.prompt]

    @property
    def is_only_echo(self) -> bool:
        return self.echo and self.max_tokens == 0

    def params(self, llm: LLM) -> SamplingParams:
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

    def params(self, llm: LLM) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self.tools and not self.parallel_tool_calls:
            raise ApiError(400, "jaxinfer cannot hold a reply to one tool call.", param="parallel_tool_calls")
        top = self.top_logprobs if self.logprobs else None
        return self.sampling_params(llm, max_tokens=self.max_completion_tokens, logprobs=top)


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
