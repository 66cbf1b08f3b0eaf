// The files of gguf-py/tileq/_workers/, which the build copies in.
#pragma once

namespace tileq::python {

extern const char* const kServeSource;
extern const char* const kConversationSource;
extern const char* const kTemplateSource;
extern const char* const kHubSource;

}  // namespace tileq::python
