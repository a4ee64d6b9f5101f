"""Look up in a bundle the things that a request names: sites, a lens and tokens."""

from collections.abc import Iterable

from lensport.bundle.folder import Bundle
from lensport.bundle.lenses import BundleLens
from lensport.errors import InvalidRequest, UnsupportedSite, brief


def lens_index(bundle: Bundle, name: str | None) -> int:
    """Return the index of the bundle's lens with this name. None means the first lens."""
    names = [lens.name for lens in bundle.lenses]
    if name is not None and name not in names:
        raise InvalidRequest(f"no lens {brief(name)}; this bundle has {', '.join(names)}")
    return 0 if name is None else names.index(name)


def site_indices(bundle: Bundle, sites: list[str] | None, lens: BundleLens | None) -> list[int]:
    """Return the indices of the named sites, in the order given and without repeats.

    If `lens` is given, each site must have a J in it. `sites` None means all the sites that qualify.
    """
    known = bundle.sites
    if sites is None:
        return list(range(len(known))) if lens is None else lens.sites
    found = []
    for site in dict.fromkeys(sites):
        if site not in known:
            unbroken = bundle.manifest.sites[-1].order == len(known) - 1
            has = f"{known[0]} to {known[-1]}" if unbroken else ", ".join(known)
            raise UnsupportedSite(f"no site {brief(site)}; this bundle has {has}")
        found.append(known.index(site))
        if lens is not None and found[-1] not in lens.sites:
            raise UnsupportedSite(f"the lens {lens.name} has no J for {site}, only for blocks {lens.listed.blocks}")
    return found


def require_real(bundle: Bundle, ids: Iterable[int], name: str) -> None:
    """Refuse any id that is not a real token of the model. `name` is the field to blame."""
    for token_id in ids:
        if token_id >= bundle.prompter.vocabulary.rows or not bundle.prompter.vocabulary.is_real(token_id):
            size = bundle.manifest.tokenizer.vocabulary_size
            raise InvalidRequest(f"{name} has id {token_id}, which is none of this model's {size} real tokens")
