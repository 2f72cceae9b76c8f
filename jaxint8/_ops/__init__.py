"""Operations on arrays, with no Flax in them."""
