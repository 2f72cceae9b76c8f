// The table of an ISA, from its own INT8 tile and the shared kernels.

constexpr Kernels MakeKernels(const char* name, int64_t panel_width, bool needs_headroom,
                              TileTraits tile, Costs costs,
                              void (*multiply_int8)(const Int8Tile&)) {
  return {name,          panel_width,   needs_headroom, tile,      costs,    Quantize,
          multiply_int8, MultiplyFloat, Finish,         LstmGates, GruGates, Maximum,
          SumExp,        OperateOnRows, Attend,         Magnitude};
}
