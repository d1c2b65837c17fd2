"""Add and remove users of the tests' own MinIO, through its admin API."""

import hashlib
import json
import os
import uuid
from typing import NamedTuple

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.httpsession import URLLib3Session
from cryptography.hazmat.primitives.ciphers.aead import AESGCM


class User(NamedTuple):
    key: str
    secret: str


def add_user(server, policy="readwrite"):
    user = User(f"user{uuid.uuid4().hex[:12]}", uuid.uuid4().hex)
    settings = json.dumps({"secretKey": user.secret, "status": "enabled"}).encode()
    _admin(server, "PUT", f"add-user?accessKey={user.key}", _encrypted(settings, server.secret))
    _admin(
        server, "PUT", f"set-user-or-group-policy?isGroup=false&policyName={policy}&userOrGroup={user.key}"
    )
    return user


def remove_user(server, user):
    _admin(server, "DELETE", f"remove-user?accessKey={user.key}")


def _admin(server, method, path, body=b""):
    request = AWSRequest(method, f"{server.endpoint}/minio/admin/v3/{path}", data=body)
    S3SigV4Auth(Credentials(server.key, server.secret), "s3", "us-east-1").add_auth(request)
    response = URLLib3Session().send(request.prepare())
    assert response.status_code == 200, response.text


def _encrypted(data, password):
    """A short body as the admin API wants it: the last and only packet of a stream, under PBKDF2 and AES-GCM."""
    salt, nonce, algorithm, is_last = os.urandom(32), os.urandom(8), b"\x02", b"\x80"
    cipher = AESGCM(hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 8192))
    header_tag = cipher.encrypt(nonce + (0).to_bytes(4, "little"), b"", None)
    return (
        salt
        + algorithm
        + nonce
        + cipher.encrypt(nonce + (1).to_bytes(4, "little"), data, is_last + header_tag)
    )
