"""The constants of the sampling noise, which every backend computes alike.

    key     = mix64(slot's key ^ Σ mix64(slot's key ^ (position << 32 | id)))   over the history
    bits    = mix32(mix32(token id ^ key's low half) + key's high half)
    u       = min((bits + ½) / 2³², BELOW_ONE)
    gumbel  = -log(-log1p(-u))

Small u gives large noise, so the tail that decides rare tokens keeps float32's full precision.
The history's hash is a sum of hashes so that it can be taken in any order.
"""

import hashlib
import struct

# Both mixers are x ^= x >> a; x *= A; x ^= x >> b; x *= B; x ^= x >> c: SplitMix64's finalizer
# with shifts 30, 27, 31, and MurmurHash3's with 16, 13, 16.
MIX64_A, MIX64_B = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
MIX32_A, MIX32_B = 0x85EBCA6B, 0xC2B2AE35
BELOW_ONE = 1 - 2**-24


def noise_key(seed: int, sample_index: int) -> int:
    """A slot's key, as a signed 64-bit integer."""
    digest = hashlib.blake2b(struct.pack("<qQ", seed, sample_index), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
