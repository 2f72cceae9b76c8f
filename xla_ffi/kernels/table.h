// The table of an ISA, from its own `MultiplyInt8` and the shared kernels.

constexpr Kernels MakeKernels(const char* name, int64_t panel_width, bool needs_headroom,
                              TileTraits tile, Costs costs) {
  return {name,
          panel_width,
          needs_headroom,
          tile,
          costs,
          ScaleOfRange,
          Quantize,
          [](const Int8Tile& own) { MultiplyInt8<false>(own, {nullptr, 1, 0, 0, own.depth}); },
          MultiplyInt8<true>,
          MultiplyFloat,
          Finish,
          LstmGates,
          GruGates,
          Maximum,
          SumExp,
          OperateOnRows,
          Attend,
          AttendPart,
          Magnitude,
          PairRows,
          ReduceWindows,
          FinishPixels,
          OrderDepth};
}
