"""Moves the forms that the search chooses between to a file, since a trial reads few of them."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxint8._numerics.arena import belongs_in_arena
from jaxint8._ops.product import Product
from jaxint8._rounding.plan import ProductPlan
from jaxint8._runtime.memory import release_freed_memory
from jaxint8._runtime.shelf import shelved


def shelved_products(products: Sequence[Product]) -> Sequence[Product]:
    """Returns copies whose packed weights lie in a temporary file, and deletes the originals.

    If the weights stay in memory, it returns `products` itself.
    """
    # The arena takes these back, so the quantized model does not depend on the file.
    packed = {id(x): x for x in jax.tree.leaves(products) if belongs_in_arena(x)}
    if (copies := shelved(list(map(np.asarray, packed.values())))) is None:
        return products
    moved = dict(zip(packed, jax.device_put(copies), strict=True))
    products = jax.tree.map(lambda x: moved.get(id(x), x), products)
    for array in packed.values():
        array.delete()
    release_freed_memory()
    return products


def shelve_forms(plans: Sequence[ProductPlan]) -> None:
    """Moves the integer forms to a temporary file. Models made of them earlier cannot then run."""
    forms = [form for plan in plans for form in plan.forms[:-1] if not form.is_shelved]
    products = [form.product for form in forms]
    if (moved := shelved_products(products)) is not products:
        for form, product in zip(forms, moved, strict=True):
            form.shelve(product)
