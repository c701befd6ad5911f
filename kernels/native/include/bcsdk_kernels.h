/* The C API of all kernels. */
#ifndef BCSDK_KERNELS_H
#define BCSDK_KERNELS_H

#include "bcsdk/antialias.h"
#include "bcsdk/breast.h"
#include "bcsdk/decision.h"
#include "bcsdk/drift.h"
#include "bcsdk/errors.h"
#include "bcsdk/forest.h"
#include "bcsdk/fusion.h"
#include "bcsdk/image.h"
#include "bcsdk/image_checks.h"
#include "bcsdk/jpeg.h"
#include "bcsdk/lbp.h"
#include "bcsdk/macenko.h"
#include "bcsdk/morphology.h"
#include "bcsdk/network.h"
#include "bcsdk/outliers.h"
#include "bcsdk/png.h"
#include "bcsdk/recode.h"
#include "bcsdk/resize.h"
#include "bcsdk/risk.h"
#include "bcsdk/rows.h"
#include "bcsdk/runtime.h"
#include "bcsdk/sinkhorn.h"
#include "bcsdk/tiff.h"
#include "bcsdk/tissue.h"

#endif
