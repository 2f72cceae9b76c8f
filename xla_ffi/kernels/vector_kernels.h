// Everything that is written once over an ISA's vector type. The order is that of dependency.
// clang-format off
#include "kernels/several.h"
#include "kernels/maths.h"
#include "kernels/row_groups.h"
#include "kernels/quantize.h"
#include "kernels/float_tile.h"
#include "kernels/finish.h"
#include "kernels/gates.h"
#include "kernels/softmax.h"
#include "kernels/functions.h"
#include "kernels/halves.h"
#include "kernels/row_maps.h"
#include "kernels/operations.h"
#include "kernels/attention.h"
#include "kernels/attention_part.h"
#include "kernels/windows.h"
#include "kernels/pixels.h"
// clang-format on
