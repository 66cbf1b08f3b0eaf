#include "models/mix.h"

#include <tileq_models.h>

#include "api/boundary.h"
#include "api/files.h"

using namespace tileq;
using namespace tileq::api;

tileq_status tileq_file_mixed_type(const tileq_file* file, const char* preset, const char* name,
                                   int64_t columns, tileq_type* type) {
  return guarded([&] {
    const Preset mix = preset_named(given(preset, "preset"));
    if (mix.format == nullptr) fail("COPY has no types of its own");
    const Tensor matrix{given(name, "name"), &format_named("F32"), {columns}, {}};
    check_shape(matrix);
    const Engine engine = engine_for(*mix.format);
    const Format& wanted = mixed_type(mix, engine, data_of(file), matrix, false);
    *given(type, "type") = fitting_format(wanted, columns, engine).gguf_id;
  });
}
