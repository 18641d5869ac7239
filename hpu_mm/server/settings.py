"""Defines the HTTP server's settings, which `hpu-mm serve` and Ray Serve replicas both take."""

import ssl
from dataclasses import dataclass, fields
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictBool, StrictStr

from hpu_mm import env
from hpu_mm.errors import ConfigError
from hpu_mm.utils.validation import Integer, NonNegativeInteger, PositiveInteger, option, validate_fields

_LoraModules = Annotated[
    list[StrictStr | dict[str, Any]], Field(description='a list, such as ["name=folder"]')
]
_Strings = Annotated[
    list[StrictStr],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value or []),
    Field(description="a string, or a list of them"),
]
_Origins = Annotated[list[StrictStr], Field(description='a list, such as ["https://example.com"]')]


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """These settings give the HTTP application its model names, access control, load limits and telemetry."""

    served_model_name: _Strings = option((), "the model names that clients may ask for (default: MODEL)")
    lora_modules: _LoraModules = option((), "the LoRA adapters to serve as models, each as NAME=PATH")
    api_key: _Strings = option(
        (),
        "the API keys, one of which every request must send, except to the probes and /metrics "
        "(default: VLLM_API_KEY)",
    )
    allowed_origins: _Origins = option(
        (), "the origins of the web pages that may call the server (CORS), or * for all", one_argument=True
    )
    max_body_bytes: PositiveInteger | None = option(
        None,
        "the maximum size of a request body, in bytes "
        "(default: 64 MiB; for chats with media, 256 MiB; for a speech model, enough for --max-media-bytes)",
    )
    max_queue: NonNegativeInteger = option(
        1024, "the maximum number of answers that may wait beyond --max-num-seqs; further requests get a 429"
    )
    max_queue_bytes: PositiveInteger = option(
        2**32, "the bytes of host memory that open requests may hold in all, their prepared media included"
    )
    max_upload_bytes: PositiveInteger = option(
        2**29, "the part of --max-queue-bytes that request bodies may hold while they are still arriving"
    )
    root_path: StrictStr | None = option(None, "the URL prefix under which a proxy serves the routes")
    return_tokens_as_token_ids: StrictBool = option(
        False, "write each token in logprobs as token_id:N, and not as text"
    )
    enable_prompt_tokens_details: StrictBool = option(
        True, "say in each reply's usage how many of the prompt's tokens were found in the prefix cache"
    )
    enable_per_request_metrics: StrictBool = option(
        False, "add the timings of its answer to each chat completion and text completion, as metrics"
    )
    enable_log_requests: StrictBool = option(False, "log a line for every request, not only for refused ones")
    otlp_traces_endpoint: StrictStr | None = option(
        None, "the OpenTelemetry collector that receives a span for each request"
    )

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> "ServerSettings":
        """Builds the server's settings from `arguments`, and removes those keys from the dict."""
        given = {field.name: arguments.pop(field.name) for field in fields(cls) if field.name in arguments}
        if given.get("api_key") is None:
            given["api_key"] = env.api_key()
        return cls(**given)

    def body_limit(self, max_audio_bytes: int, chats_with_media: bool) -> int:
        """Returns the maximum size of a request body in bytes.

        The default fits the largest recording, or a chat of 100 screenshots, which every turn sends again.
        """
        return self.max_body_bytes or max(2**28 if chats_with_media else 2**26, max_audio_bytes + 2**20)

    def __post_init__(self) -> None:
        keys = self.api_key if isinstance(self.api_key, list | tuple) else [self.api_key]
        # This check comes before validate_fields, whose error message would print the key.
        if self.api_key is not None and not all(isinstance(key, str) for key in keys):
            raise ConfigError("the API key must be a string; put the key in quotes")
        if "" in keys:  # An unset shell variable must not leave the server open.
            raise ConfigError("the API key is empty; give a key, or leave the setting out")
        validate_fields(self, ConfigError)


@dataclass(frozen=True, kw_only=True)
class ListenSettings:
    """These settings control the address, TLS and shutdown of `hpu-mm serve`.

    Under Ray Serve they do not apply, because Ray's proxy does those jobs.
    """

    host: StrictStr = option("127.0.0.1", "the address to listen on; in a container, use 0.0.0.0")
    port: Integer = option(8000, "the port to listen on; 0 picks a free port")
    drain_seconds: NonNegativeInteger = option(
        120, "the seconds that open requests get to finish after SIGTERM"
    )
    ssl_certfile: StrictStr | None = option(
        None, "the server's certificate, as a PEM file; giving one turns TLS on"
    )
    ssl_keyfile: StrictStr | None = option(
        None, "the private key of the server's certificate, unless --ssl-certfile holds the key too"
    )
    ssl_ca_certs: StrictStr | None = option(
        None, "a PEM file of the certificate authorities that clients' certificates are checked against"
    )
    ssl_cert_reqs: Annotated[Integer, Field(ge=0, le=2)] = option(
        0, "whether a client's certificate is ignored (0), optional (1) or required (2)"
    )
    ssl_ciphers: StrictStr | None = option(None, "the TLS ciphers to allow, as an OpenSSL cipher list")

    def __post_init__(self) -> None:
        validate_fields(self, ConfigError)

    def tls_context(self) -> ssl.SSLContext | None:
        """Returns the TLS context that the --ssl flags describe, or None for plain HTTP."""
        if not self.ssl_certfile:
            if self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers:
                raise ConfigError("TLS needs a certificate; give --ssl-certfile")
            return None
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ConfigError(
                "checking clients' certificates needs certificate authorities; give --ssl-ca-certs"
            )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.VerifyMode(self.ssl_cert_reqs)
        try:
            # The empty password keeps OpenSSL from prompting for one.
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, password="")
            if self.ssl_ca_certs:
                context.load_verify_locations(self.ssl_ca_certs)
            if self.ssl_ciphers:
                context.set_ciphers(self.ssl_ciphers)
        except OSError as error:
            raise ConfigError(
                f"TLS cannot start ({error}); check that the --ssl files exist, match and are in PEM"
            ) from error
        return context
