// Parsers and printers that the attributes and ops of the dist dialect share.

#ifndef MESHWRIGHT_DIALECTS_DIST_SYNTAX_H
#define MESHWRIGHT_DIALECTS_DIST_SYNTAX_H

#include "dialects/dist/Dist.h"

#include "mlir/IR/DialectImplementation.h"

namespace meshwright::dist {

/// `@world ["dp" = 2, "tp" = 2] ranks [0, 1, 2, 3]`
MeshAttr parseMesh(mlir::AsmParser &parser);
void printMesh(mlir::AsmPrinter &printer, const Mesh &mesh);

/// `[shard(0), replicate]`
mlir::ParseResult parsePlacements(mlir::AsmParser &parser,
                                  mlir::ArrayAttr &placements);
void printPlacements(mlir::AsmPrinter &printer, mlir::Operation *op,
                     mlir::ArrayAttr placements);

/// An f64 in its shortest exact decimal form, such as `0.001` or `1.0e-08`.
mlir::FailureOr<llvm::APFloat> parseDouble(mlir::AsmParser &parser);
void printDouble(mlir::AsmPrinter &printer, const llvm::APFloat &value);

/// `[a, b]`, where each element is an `Attr` with an optional dialect prefix.
template <typename Attr>
mlir::FailureOr<SmallVector<Attr>> parseList(mlir::AsmParser &parser) {
  SmallVector<Attr> elements;
  if (parser.parseCommaSeparatedList(mlir::AsmParser::Delimiter::Square, [&] {
        return parser.parseCustomAttributeWithFallback(elements.emplace_back());
      }))
    return mlir::failure();
  return elements;
}

template <typename Attr>
void printList(mlir::AsmPrinter &printer, ArrayRef<Attr> elements) {
  printer << "[";
  llvm::interleaveComma(elements, printer, [&](Attr element) {
    printer.printStrippedAttrOrType(element);
  });
  printer << "]";
}

} // namespace meshwright::dist

#endif // MESHWRIGHT_DIALECTS_DIST_SYNTAX_H
