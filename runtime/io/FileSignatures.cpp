#include "runtime/io/FileSignatures.h"

#include "support/Format.h"

namespace meshwright::runtime {

void rejectUnsupportedFormat(const MappedFile &file) {
  std::string_view start = file.getCharacters().substr(0, 512);
  const std::string &location = file.getPath().native();
  if (start.starts_with("version https://git-lfs"))
    throwInputError(location, "this is a Git LFS pointer, not the file's "
                              "content; run 'git lfs pull'");
  bool isTorchZip = start.starts_with("PK\3\4") && start.contains("data.pkl");
  // A pickle of the magic number that precedes PyTorch's older format.
  bool isTorchPickle = start.starts_with("\x80\x02\x8a\x0a\x6c\xfc\x9c\x46");
  if (isTorchZip || isTorchPickle)
    throwInputError(location,
                    "this is a PyTorch .pt file, which can contain code; "
                    "convert it with safetensors.torch.save_file");
}

std::string_view getTextContent(const MappedFile &file) {
  rejectUnsupportedFormat(file);
  std::string_view content = file.getCharacters();
  // Without a byte order mark, one of the first two bytes is zero.
  if (content.starts_with("\xff\xfe") || content.starts_with("\xfe\xff") ||
      (content.size() >= 2 && (content[0] == 0) != (content[1] == 0)))
    throwInputError(file.getPath().native(),
                    "the file is UTF-16 text; save it as UTF-8");
  return content;
}

} // namespace meshwright::runtime
